"""Rules for converting between colour spaces."""

from glovebox.core.secret import Secret
from glovebox.ops import elementwise as e
from glovebox.ops.select import where
from glovebox.ops.shape import moveaxis, stack, stop_gradient
from glovebox.tensorflow.rules.registry import RuleContext, rule


@rule("RGBToHSV")
def _rgb_to_hsv(context: RuleContext, images: Secret) -> Secret:
    red, green, blue = moveaxis(images, -1, 0)
    value = e.maximum(e.maximum(red, green), blue)
    chroma = value - e.minimum(e.minimum(red, green), blue)
    # The inner choices keep a division by zero out of the gradient.
    saturation = where(value > 0, chroma / where(value > 0, value, 1), 0)
    scale = 1 / where(chroma > 0, chroma, 1) * (1 / 6)
    not_red = where(green == value, scale * (blue - red) + 2 / 6, scale * (red - green) + 4 / 6)
    hue = where(chroma > 0, where(red == value, scale * (green - blue), not_red), 0)
    return stack([where(hue < 0, hue + 1, hue), saturation, value], -1)


@rule("HSVToRGB")
def _hsv_to_rgb(context: RuleContext, images: Secret) -> Secret:
    """TensorFlow gives it no gradient."""
    hue, saturation, value = moveaxis(stop_gradient(images), -1, 0)
    sixths = hue * 6
    ramps = abs(sixths - 3) - 1, 2 - abs(sixths - 2), 2 - abs(sixths - 4)
    return stack([(1 - saturation + saturation * e.clip(r, 0, 1)) * value for r in ramps], -1)
