"""Colour means one thing everywhere. The hues are Okabe and Ito's, shifted for contrast as text."""

from typing import NamedTuple

from foolscope.constants import Theme


class Palette(NamedTuple):
    """One theme's colours, as hex strings, by role. The field names are also the page's CSS variables."""

    background: str
    card: str
    foreground: str
    muted: str
    line: str
    clean: str
    fooled: str
    target: str

    def get_color(self, role: str) -> str:
        """Return the colour of the field named `role`."""
        return getattr(self, role)


PALETTES: dict[Theme, Palette] = {
    "light": Palette("#f6f5f1", "#ffffff", "#16181d", "#5b616e", "#dfded8", "#0067a5", "#b84800", "#a2317c"),
    "dark": Palette("#0f1116", "#191c24", "#eef0f4", "#a0a7b5", "#2e3340", "#62b8ee", "#ffa54d", "#f090cc"),
}
