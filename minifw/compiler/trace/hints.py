"""What the caller of a primitive wishes or knows, beyond its arguments. It bears on the choice of a kernel."""

from typing import Literal, NamedTuple


class Hints(NamedTuple):
    algorithms: tuple[str, ...] = ()
    """The first of these that applies is taken."""
    searches: bool = False
    """Time the algorithms, in place of trusting estimates."""
    is_gradient: bool = False
    """It is part of a backward pass."""
    repeats_terms: bool = False
    """It computes its elementwise terms by itself, because keeping those of the forward pass would cost more."""
    image_layout: Literal["channels-first", "channels-last"] | None = None
    """In which it takes and gives images, if it slides a window over them."""
    is_alone: bool = False
    """Nothing else in the trace slides a window, so no change of layout cancels against another."""
    rectifies: bool = False
    """It applies Relu to the images first, and would like the kernel to do so as it loads them."""
    is_repeated: bool = False
    """It is a step of a loop, so a factor that the loop does not change is worth preparing."""
    from_halves: bool = False
    """Its float32 arrays were widened from float16."""
    sums_in_halves: bool = False
    """Then its sums may be kept in float16."""
    allows_tf32: bool = False
    """float32 factors may be rounded to 10 bits."""
    allows_bfloat16: bool = False
    """Or to 7."""
