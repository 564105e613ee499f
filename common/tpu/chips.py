"""The constants of the timing model: what each step costs on each TPU generation.

The v4 figures are fits to measurements published in
github.com/ayaka14732/pallas-tpu-tutorial and
github.com/ayaka14732/tpu-v4-latency-numbers.
"""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from jax.experimental.pallas import tpu as pltpu


@dataclass(frozen=True)
class CopyCost:
    """A copy that has its path to itself takes `fixed + per_kib * KiB` cycles."""

    fixed: float
    per_kib: float


@dataclass(frozen=True)
class Chip:
    """One TPU generation. Times are in its own clock cycles."""

    name: str
    clock_hz: float
    cores: int
    hbm_read: CopyCost
    hbm_write: CopyCost
    on_chip: CopyCost  #: from one VMEM buffer to another, on either core
    remote: CopyCost  #: between chips, before `copy_hop` for each link on the way
    copy_hop: float
    signal_fixed: float  #: between chips, before `signal_hop` for each link on the way
    signal_hop: float
    signal_other_core: float
    signal_issue: float  #: how long a signal to another chip keeps its sender busy
    link_buffer_kib: float  #: how much of a blocked flow fits beyond its link
    mxu_load: float  #: to put 128 x 128 weights into an MXU; never measured alone

    @property
    def sheet(self) -> Any:
        """JAX's data sheet for one core: memory sizes, peak rates and matmul types."""
        return _sheet(self.name)


_V4 = Chip(
    name="v4",
    clock_hz=1.05e9,
    cores=2,
    hbm_read=CopyCost(483.6, 1.105),
    hbm_write=CopyCost(417.5, 1.051),
    on_chip=CopyCost(376, 1.02),
    remote=CopyCost(824, 24.77),
    copy_hop=496,
    signal_fixed=160,
    signal_hop=471,
    signal_other_core=46,
    signal_issue=50,
    link_buffer_kib=72,
    mxu_load=4.5,  # Eight pushes and a latch, on two slots: the least it could be.
)

#: One-way link rates in GB/s, from How to Scale Your Model.
_LINK_RATES = {"v4": 45, "v5e": 45, "v5p": 90, "v6e": 90}


@cache
def _sheet(name: str) -> Any:
    return pltpu.get_tpu_info_for_chip(pltpu.ChipVersion(name), 1)


def _from_data_sheet(name: str, cores: int, clock_hz: float) -> Chip:
    """v4's latencies in seconds, and its rates scaled as the data sheets scale."""
    ticks = clock_hz / _V4.clock_hz
    hbm = cores * _sheet(name).mem_bw_bytes_per_second
    hbm /= _V4.cores * _V4.sheet.mem_bw_bytes_per_second
    link = _LINK_RATES[name] / _LINK_RATES["v4"]

    def faster(cost: CopyCost, factor: float) -> CopyCost:
        return CopyCost(cost.fixed * ticks, cost.per_kib * ticks / factor)

    return replace(
        _V4,
        name=name,
        clock_hz=clock_hz,
        cores=cores,
        hbm_read=faster(_V4.hbm_read, hbm),
        hbm_write=faster(_V4.hbm_write, hbm),
        on_chip=faster(_V4.on_chip, hbm),
        remote=faster(_V4.remote, link),
        copy_hop=_V4.copy_hop * ticks,
        signal_fixed=_V4.signal_fixed * ticks,
        signal_hop=_V4.signal_hop * ticks,
    )


# The data sheets give no clocks. Those of v5e and v5p follow from their peak rates at
# one row a cycle on each MXU. That of v6e is assumed to be v5p's.
CHIPS = {
    "v4": _V4,
    "v5e": _from_data_sheet("v5e", cores=1, clock_hz=1.5e9),
    "v5p": _from_data_sheet("v5p", cores=2, clock_hz=1.75e9),
    "v6e": _from_data_sheet("v6e", cores=1, clock_hz=1.75e9),
}


def named(chip: str | Chip) -> Chip:
    """The chip that a `chip=` argument stands for."""
    # A changed `Chip` keeps its name, which picks the data sheet and the lowering.
    what, name = ("chip.name", chip.name) if isinstance(chip, Chip) else ("chip", chip)
    if not isinstance(name, str) or name not in CHIPS:
        raise ValueError(f"{what} is {name!r}, but must be one of {', '.join(CHIPS)}.")
    return chip if isinstance(chip, Chip) else CHIPS[name]
