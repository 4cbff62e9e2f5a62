"""Verifies the code signature of a Mach-O binary by comparing its page hashes with its code directories.

The constants are named as in Apple's `mach-o/loader.h`, `mach-o/fat.h` and `cs_blobs.h`.
"""

import hashlib
import struct

MH_MAGIC_64 = b"\xcf\xfa\xed\xfe"
FAT_MAGIC = b"\xca\xfe\xba\xbe"
CPU_TYPE_ARM64 = 0x0100000C
LC_CODE_SIGNATURE = 0x1D
CSMAGIC_CODEDIRECTORY = 0xFADE0C02
HASH_ALGORITHMS = {1: "sha1", 2: "sha256"}  # by `hashType`

MACH_HEADER_BYTES = 32
FAT_HEADER_BYTES = 8
SUPERBLOB_HEADER_BYTES = 12
FAT_ARCH = struct.Struct(">5I")
BLOB_INDEX = struct.Struct(">2I")
NO_ARM64_MESSAGE = "it has no arm64 code"


def get_signature_error(binary: bytes) -> str | None:
    """Return why Apple silicon would reject `binary`, or None if its signature is valid or it is not Mach-O."""
    if binary.startswith(FAT_MAGIC):
        (arch_count,) = struct.unpack_from(">I", binary, 4)
        arch_table = binary[FAT_HEADER_BYTES : FAT_HEADER_BYTES + FAT_ARCH.size * arch_count]
        for cpu_type, _, offset, size_bytes, _ in FAT_ARCH.iter_unpack(arch_table):
            if cpu_type == CPU_TYPE_ARM64:
                return get_signature_error(binary[offset : offset + size_bytes])
        return NO_ARM64_MESSAGE
    if not binary.startswith(MH_MAGIC_64):
        return None
    cpu_type, _, _, command_count = struct.unpack_from("<4I", binary, 4)
    if cpu_type != CPU_TYPE_ARM64:
        return NO_ARM64_MESSAGE
    command_offset = MACH_HEADER_BYTES
    for _ in range(command_count):
        command, command_bytes, data_offset = struct.unpack_from("<3I", binary, command_offset)
        if command == LC_CODE_SIGNATURE:
            return None if _verify_signature(binary, data_offset) else "it was modified after it was signed"
        command_offset += command_bytes
    return "it is not signed"


def _verify_signature(binary: bytes, signature_offset: int) -> bool:
    """Return whether the signature has at least one code directory, and all of them match `binary`."""
    (blob_count,) = struct.unpack_from(">I", binary, signature_offset + 8)
    index_start = signature_offset + SUPERBLOB_HEADER_BYTES
    blob_index = binary[index_start : index_start + BLOB_INDEX.size * blob_count]
    blob_offsets = [signature_offset + offset for _, offset in BLOB_INDEX.iter_unpack(blob_index)]
    directory_offsets = [
        offset for offset in blob_offsets if struct.unpack_from(">I", binary, offset)[0] == CSMAGIC_CODEDIRECTORY
    ]
    return bool(directory_offsets) and all(_verify_page_hashes(binary, offset) for offset in directory_offsets)


def _verify_page_hashes(binary: bytes, directory_offset: int) -> bool:
    fields = struct.unpack_from(">5I4B", binary, directory_offset + 16)
    hash_offset, _, _, page_count, code_limit, hash_bytes, hash_type, _, log2_page_bytes = fields
    page_bytes = 1 << log2_page_bytes
    hashes_start = directory_offset + hash_offset
    expected_hashes = binary[hashes_start : hashes_start + page_count * hash_bytes]
    pages = (binary[start : min(start + page_bytes, code_limit)] for start in range(0, code_limit, page_bytes))
    actual_hashes = b"".join(hashlib.new(HASH_ALGORITHMS[hash_type], page).digest() for page in pages)
    return actual_hashes == expected_hashes
