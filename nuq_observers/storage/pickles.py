"""The modules that pickles of releases 0.1 and 0.2 name, and that have moved since."""

from nuq_observers._support.pickling import PACKAGE, stand_in

# The module, the documented one that now has its members, and those members.
_MOVED = (
    ("flows", "", ""),
    ("flows.binding", "", "_warn_of_float_training"),
    ("flows.data_parallel", "", "_Schedule _before _after"),
    ("flows.older_state", "", "_leave_float"),
    ("hf.options", ".hf", "NuqConfig"),
    ("hf.quantizer", ".hf", "Quantizer"),
    ("reporting", "", "Report"),
    ("summary", "", "Summary"),
)

for _module, _home, _names in _MOVED:
    stand_in(f"{PACKAGE}.{_module}", PACKAGE + _home, _names.split())
