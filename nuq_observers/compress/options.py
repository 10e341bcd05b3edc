"""The options of the methods that cut a tensor into buckets."""

import dataclasses

from nuq_observers._support import checks


@dataclasses.dataclass
class SizeOptions:
    bits: int = 4
    bucket_size: int | None = 1024

    def __post_init__(self) -> None:
        self.bits = checks.bits(self.bits)
        if self.bucket_size is not None:
            self.bucket_size = checks.integer("bucket_size", self.bucket_size, 1)


@dataclasses.dataclass
class TableOptions(SizeOptions):
    zero: bool = False
    ignore_small_buckets: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("zero", "ignore_small_buckets"):
            setattr(self, name, checks.flag(name, getattr(self, name)))
        if self.zero and self.bits == 1:
            raise ValueError("a signed table with zero needs bits of at least 2, got 1")


@dataclasses.dataclass
class FamilyOptions(TableOptions):
    """Those of the ALQ paper's methods. Each takes them all, so that one script can run any."""

    multiplier: float = 0.5
    interval: float = 1.0
    symmetric: bool = False
    cd_epochs: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.symmetric = checks.flag("symmetric", self.symmetric)
        self.multiplier = checks.share("multiplier", self.multiplier, whole=False)
        self.interval = checks.share("interval", self.interval)
        if self.cd_epochs is not None:
            self.cd_epochs = checks.integer("cd_epochs", self.cd_epochs, 0)
