"""When levels are refitted during training."""

_USUAL_INTERVAL = 32


def is_due(step: int, refit_every: int | None) -> bool:
    """None is at steps 0, 1, 2, 4, 8 and 16, while the data moves fastest, and then every 32."""
    if refit_every is None:
        return step % _USUAL_INTERVAL == 0 or step.bit_count() == 1
    return step % refit_every == 0
