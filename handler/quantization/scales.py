"""Scales for a whole tensor, a row, a group or a block, as one for each row and group."""

from collections.abc import Iterable

from torch import Tensor


def scales_by_row(
    scales: Tensor, outputs: int, inputs: int, blocks: Iterable[tuple[int, int]]
) -> tuple[Tensor, int]:
    """[outputs, groups] scales and the size of a group. `blocks` are the sizes that the config declares."""
    grid = scales if scales.ndim == 2 else scales.reshape(-1, 1)
    sizes = {
        (min(rows, outputs), min(columns, inputs))
        for rows, columns in (*blocks, (1, inputs), (outputs, inputs))
    }
    fitting = [size for size in sizes if grid.shape == (-(-outputs // size[0]), -(-inputs // size[1]))]
    if len(fitting) != 1 or not scales.is_floating_point():
        raise ValueError(
            f"its scales, {scales.dtype} of shape {[*scales.shape]}, do not fit {outputs} outputs "
            f"and {inputs} inputs in the way that the config says"
        )
    rows, columns = fitting[0]
    return grid.repeat_interleave(rows, 0)[:outputs], columns if columns < inputs else 0
