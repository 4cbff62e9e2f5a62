"""Helpers for emitting one LLVM function over 256-bit vectors, and JIT-compiling it for the host CPU."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import binding, ir

LANE_COUNT = 8

I8 = ir.IntType(8)
I16 = ir.IntType(16)
I32 = ir.IntType(32)
I64 = ir.IntType(64)
F32 = ir.FloatType()
POINTER = ir.PointerType()
I16X16 = ir.VectorType(I16, 2 * LANE_COUNT)
I32X8 = ir.VectorType(I32, LANE_COUNT)
F32X8 = ir.VectorType(F32, LANE_COUNT)

# llvmlite has no type annotations.
type Value = Any
type IrType = Any

_execution_engines: list[object] = []  # they own the compiled code, so they must never be freed


class IrBuilder:
    """Builds a function of type `signature`. `emit` is llvmlite's builder, for the instructions without a helper."""

    def __init__(self, signature: IrType) -> None:
        self.module = ir.Module()
        self.function = ir.Function(self.module, signature, "run")
        self.emit = ir.IRBuilder(self.function.append_basic_block())

    def gep(self, base: Value, index: Value, element_type: IrType = I8) -> Value:
        """Return the address of element `index` of an array of `element_type` at `base`."""
        return self.emit.gep(base, [I64(index) if isinstance(index, int) else index], source_etype=element_type)

    def load(self, value_type: IrType, base: Value, index: Value = 0, element_type: IrType = None) -> Value:
        """Emit an unaligned load. `index` counts in units of `element_type`, which defaults to `value_type`."""
        return self.emit.load(self.gep(base, index, element_type or value_type), typ=value_type, align=1)

    def alloca(self, value_type: IrType) -> Value:
        """Allocate a variable in the entry block, where LLVM can promote it to a register."""
        with self.emit.goto_entry_block():
            return self.emit.alloca(value_type)

    def select_minimum(self, left: Value, right: Value) -> Value:
        return self.emit.select(self.emit.icmp_signed("<", left, right), left, right)

    def splat(self, scalar: Value) -> Value:
        vector = self.emit.insert_element(ir.VectorType(scalar.type, LANE_COUNT)(None), scalar, I32(0))
        return self.emit.shuffle_vector(vector, vector, I32X8(None))

    def shuffle(self, left: Value, right: Value, lanes: Sequence[int]) -> Value:
        """Select `lanes` from the concatenation of two vectors."""
        return self.emit.shuffle_vector(left, right, ir.VectorType(I32, len(lanes))(list(lanes)))

    def call_intrinsic(self, name: str, return_type: IrType, *arguments: Value, **options: Any) -> Value:
        signature = ir.FunctionType(return_type, [argument.type for argument in arguments])
        function = self.module.globals.get(name) or ir.Function(self.module, signature, name)
        return self.emit.call(function, arguments, **options)

    def multiply_add(self, left: Value, right: Value, addend: Value) -> Value:
        return self.call_intrinsic("llvm.fmuladd.v8f32", F32X8, left, right, addend)

    @contextmanager
    def loop(self, start: Value, stop: Value, step: Value) -> Iterator[Value]:
        """Emit `for index in range(start, stop, step)` around the block, and yield `index`."""
        emit = self.emit
        preheader = emit.block
        header = self.function.append_basic_block()
        body = self.function.append_basic_block()
        exit_block = self.function.append_basic_block()
        emit.branch(header)
        emit.position_at_end(header)
        index = emit.phi(I64)
        index.add_incoming(start, preheader)
        emit.cbranch(emit.icmp_signed("<", index, stop), body, exit_block)
        emit.position_at_end(body)
        yield index
        index.add_incoming(emit.add(index, step), emit.block)
        emit.branch(header)
        emit.position_at_end(exit_block)

    def compile(self) -> int:
        """Finish, optimize and compile the function, and return its address."""
        self.emit.ret_void()
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(
            cpu=binding.get_host_cpu_name(), features=binding.get_host_cpu_features().flatten(), jit=True
        )
        module = binding.parse_assembly(str(self.module), binding.create_context())
        module.triple = machine.triple
        module.data_layout = str(machine.target_data)
        tuning_options = binding.create_pipeline_tuning_options(speed_level=1)
        tuning_options.loop_unrolling = False
        pass_builder = binding.create_pass_builder(machine, tuning_options)
        pass_builder.getModulePassManager().run(module, pass_builder)
        execution_engine = binding.create_mcjit_compiler(module, machine)
        _execution_engines.append(execution_engine)
        execution_engine.finalize_object()
        return int(execution_engine.get_function_address("run"))
