"""The dialog that shows an adapter's effect on each layer as heat maps."""

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QDialog, QHeaderView, QTableWidget, QTableWidgetItem, QTabWidget, QVBoxLayout, QWidget

from timbrel.types.adapter_report import AdapterReport, HeatMap
from timbrel_app.gui.widgets.controls import ColorRole, ElidedLabel, Label, add_to_layout, get_palette_color

LEGEND = "Each cell is the change in one layer's output on real speech, in percent. Blank layers are untouched."
MIN_WIDTH_PIXELS = 640
MAX_WIDTH_PIXELS = 1280
HEADER_WIDTH_PIXELS = 260
BLOCK_WIDTH_PIXELS = 42
HEIGHT_PIXELS = 580
INVERTED_TEXT_INTENSITY = 0.7  # a cell above this is too saturated for the normal text color


class AdapterReportDialog(QDialog):
    """Shows an `AdapterReport`, with a tab for each model component."""

    def __init__(self, parent: QWidget, report: AdapterReport) -> None:
        super().__init__(parent)
        self.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        self.setWindowTitle("What the adapter does")
        self.verdict_label = Label(" ".join([report.verdict, *report.notes]), wrap=True)
        self.component_tabs = QTabWidget()
        for heat_map in report.heat_maps:
            title = heat_map.component[0].upper() + heat_map.component[1:]
            self.component_tabs.addTab(_create_table(heat_map, report.max_effect or 1), title)

        layout = add_to_layout(
            QVBoxLayout(self),
            ElidedLabel(report.name, "heading"),
            Label(report.summary, "muted"),
            self.verdict_label,
            self.component_tabs,
            Label(LEGEND, "detail", wrap=True),
            stretch=self.component_tabs,
        )
        layout.setContentsMargins(18, 16, 18, 16)
        block_count = max(map(_count_blocks, report.heat_maps), default=1)
        table_width = HEADER_WIDTH_PIXELS + BLOCK_WIDTH_PIXELS * block_count
        self.resize(max(MIN_WIDTH_PIXELS, min(table_width, MAX_WIDTH_PIXELS)), HEIGHT_PIXELS)


def _count_blocks(heat_map: HeatMap) -> int:
    return max(map(len, heat_map.block_effects.values()), default=1)


def _create_table(heat_map: HeatMap, max_effect: float) -> QTableWidget:
    """Create a table with a row per layer type and a column per block. A layer outside the blocks spans its row."""
    block_count = _count_blocks(heat_map)
    layer_names = [*heat_map.block_effects, *heat_map.other_effects]
    table = QTableWidget(len(layer_names), block_count)
    table.setAccessibleName(f"Heat map of the {heat_map.component} part")
    table.setVerticalHeaderLabels([name.removeprefix("diff_estimator.") for name in layer_names])
    table.setHorizontalHeaderLabels([str(block_index) for block_index in range(block_count)])
    table.setEditTriggers(QTableWidget.EditTrigger.NoEditTriggers)
    table.setSelectionMode(QTableWidget.SelectionMode.NoSelection)
    table.horizontalHeader().setSectionResizeMode(QHeaderView.ResizeMode.Stretch)
    table.horizontalHeader().setMinimumSectionSize(38)
    table.verticalHeader().setDefaultSectionSize(28)

    spanning_rows: list[list[float | None]] = [[effect] for effect in heat_map.other_effects.values()]
    for row_index, effects in enumerate([*heat_map.block_effects.values(), *spanning_rows]):
        if len(effects) < block_count:
            table.setSpan(row_index, 0, 1, block_count)
        for block_index, effect in enumerate(effects):
            if effect is not None:
                table.setItem(row_index, block_index, _create_cell(effect, intensity=effect / max_effect))
    return table


def _create_cell(effect: float, intensity: float) -> QTableWidgetItem:
    """Create a cell that shows `effect` as a percentage, shaded by `intensity` in [0, 1]."""
    background_color = get_palette_color(ColorRole.Accent)
    background_color.setAlphaF(0.05 + 0.95 * intensity)
    text_role = ColorRole.HighlightedText if intensity > INVERTED_TEXT_INTENSITY else ColorRole.Text
    item = QTableWidgetItem(f"{100 * effect:.1f}")
    item.setBackground(background_color)
    item.setForeground(get_palette_color(text_role))
    item.setTextAlignment(Qt.AlignmentFlag.AlignCenter)
    return item
