"""The tab bar that selects the main window's page."""

from PySide6.QtWidgets import QTabBar

PAGE_TITLES = {
    "say": "Speak",
    "convert": "Convert",
    "edit": "Edit",
    "sing": "Sing",
    "script": "Script",
    "history": "History",
}


class PageTabBar(QTabBar):
    """A tab for each page in `PAGE_TITLES`, addressed by the page's name."""

    def __init__(self) -> None:
        super().__init__(drawBase=False, expanding=False)
        self.setObjectName("pages")
        self.setAccessibleName("Pages")
        for title in PAGE_TITLES.values():
            self.addTab(title)

    @property
    def current_page(self) -> str:
        return list(PAGE_TITLES)[self.currentIndex()]

    def select_page(self, page: str) -> None:
        self.setCurrentIndex(list(PAGE_TITLES).index(page))
