"""`python -m natgrad.cli`."""

from natgrad.cli import main

raise SystemExit(main())
