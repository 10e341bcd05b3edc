"""``python -m nuq_observers`` is the command ``nuq``."""

from nuq_observers.cli import main

raise SystemExit(main())
