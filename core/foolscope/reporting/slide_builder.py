"""A 16:9 slide to draw on. Coordinates are in inches from the top left, on a 16×9 page."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from foolscope.constants import Theme
from foolscope.data.images import UInt8Image, create_thumbnail, get_image_shape
from foolscope.metadata import Prediction
from foolscope.reporting.display_images import DISPLAY_SIDE
from foolscope.reporting.palette import PALETTES
from foolscope.reporting.style import style_axes
from foolscope.reporting.text_layout import LINE_HEIGHT, fit_text

MARGIN = 0.4
CONTENT_WIDTH = 15.2
PLOT_FONT_SIZE = 22
_PAGE_WIDTH = 16
_PAGE_HEIGHT = 9
_POINTS_PER_INCH = 72
_ALIGNMENT_OFFSETS = {"left": 0, "center": 0.5, "right": 1}


class Box(NamedTuple):
    """A rectangle on the slide."""

    x: float
    y: float
    width: float
    height: float

    def split_columns(self, count: int, gap: float) -> list["Box"]:
        """Return `count` equal columns, `gap` apart."""
        width = (self.width - gap * (count - 1)) / count
        return [self._replace(x=self.x + index * (width + gap), width=width) for index in range(count)]

    def split_rows(self, count: int, gap: float = 0) -> list["Box"]:
        """Return `count` equal rows, `gap` apart."""
        height = (self.height - gap * (count - 1)) / count
        return [self._replace(y=self.y + index * (height + gap), height=height) for index in range(count)]

    def place_below(self, height: float, gap: float = 0) -> "Box":
        """Return a box of the same width and of `height`, starting `gap` below this one."""
        return self._replace(y=self.y + self.height + gap, height=height)

    def place_above(self, height: float) -> "Box":
        """Return a box of the same width and of `height`, ending at the top of this one."""
        return self._replace(y=self.y - height, height=height)

    def fit_image(self, image: UInt8Image) -> "Box":
        """Return the largest centred box with the aspect ratio of `image`."""
        height, width = get_image_shape(image)
        scale = min(self.height / height, self.width / width)
        return self.scale_sides(height * scale / self.height, width * scale / self.width)

    def scale_sides(self, height_factor: float, width_factor: float) -> "Box":
        """Return this box scaled about its centre."""
        width = self.width * width_factor
        height = self.height * height_factor
        return Box(self.x + (self.width - width) / 2, self.y + (self.height - height) / 2, width, height)


class SlideBuilder:
    """Draws on `figure`, which starts with a headline and a caption. A `role` names a colour of the palette."""

    def __init__(self, headline: str, caption: str, theme: Theme) -> None:
        self.palette = PALETTES[theme]
        self.figure = Figure((_PAGE_WIDTH, _PAGE_HEIGHT), dpi=120, facecolor=self.palette.background)
        self.axes = self.figure.add_axes(
            (0, 0, 1, 1), xlim=(0, _PAGE_WIDTH), ylim=(_PAGE_HEIGHT, 0), autoscale_on=False
        )
        self.axes.set_axis_off()
        self.draw_text(Box(MARGIN, 0.12, CONTENT_WIDTH, 1.02), headline, 30, bold=True)
        self.draw_text(Box(MARGIN, 8.45, 13.6, 0.48), caption, 15, "muted")
        self.draw_text(Box(14.1, 8.45, 1.5, 0.48), "foolscope", 15, "muted", bold=True, align="right")

    def draw_text(
        self,
        box: Box,
        text: str,
        size: float,
        role: str = "foreground",
        *,
        bold: bool = False,
        align: Literal["left", "center", "right"] = "left",
    ) -> None:
        """Draw `text` at `size` points, wrapped and shrunk until it fits `box`."""
        text, size = fit_text(text, box.width * _POINTS_PER_INCH, box.height * _POINTS_PER_INCH, size, bold=bold)
        self.axes.text(
            box.x + box.width * _ALIGNMENT_OFFSETS[align],
            box.y + box.height / 2,
            text,
            size=size,
            color=self.palette.get_color(role),
            ha=align,
            va="center",
            weight="bold" if bold else "normal",
            linespacing=LINE_HEIGHT - 0.1,
        )

    def draw_title(self, box: Box, text: str, role: str = "foreground") -> None:
        """Draw a bold, centred title above `box`."""
        self.draw_text(box.place_above(0.48), text, 20, role, bold=True, align="center")

    def draw_image(self, box: Box, image: UInt8Image, crop_fractions: tuple[float, float] | None = None) -> Box:
        """Draw `image` as large as fits, and return the rows of `box` that it covers.

        `crop_fractions` outlines that centred fraction of its height and width.
        """
        x, y, width, height = frame = box.fit_image(image)
        extent = (x, x + width, y + height, y)
        self.axes.imshow(create_thumbnail(image, DISPLAY_SIDE), extent=extent, interpolation="none", aspect="auto")
        if crop_fractions:
            crop = frame.scale_sides(*crop_fractions)
            self.axes.add_patch(Rectangle(crop[:2], *crop[2:], fill=False, ec="white", linestyle="--", linewidth=1.2))
        return box._replace(y=y, height=height)

    def draw_predictions(self, image_box: Box, predictions: Sequence[Prediction], role: str) -> None:
        """Draw the first two `predictions` as labelled bars under `image_box`; they take 1.26 inches."""
        first_box = image_box.place_below(0.72, 0.08)
        styles = ((first_box, 26, role, True), (first_box.place_below(0.42, 0.04), 17, "muted", False))
        for prediction, (box, size, bar_role, bold) in zip(predictions, styles, strict=False):
            colour = self.palette.get_color(bar_role)
            self.axes.add_patch(
                Rectangle(box[:2], box.width * prediction.probability, box.height, fc=colour, alpha=0.18)
            )
            label_box = box._replace(x=box.x + 0.08, width=box.width - 1.35)
            self.draw_text(label_box, prediction.label, size, bar_role, bold=bold)
            percentage = f"{prediction.probability:.0%}"
            self.draw_text(box._replace(width=box.width - 0.08), percentage, size, bar_role, bold=bold, align="right")

    def add_axes(self, box: Box) -> Axes:
        """Return styled axes whose data area is `box`; their labels lie outside it."""
        bottom = _PAGE_HEIGHT - box.y - box.height
        axes = self.figure.add_axes(
            (box.x / _PAGE_WIDTH, bottom / _PAGE_HEIGHT, box.width / _PAGE_WIDTH, box.height / _PAGE_HEIGHT)
        )
        style_axes(axes, self.palette, PLOT_FONT_SIZE)
        return axes
