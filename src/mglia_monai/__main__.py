"""`python -m mglia_monai` is `mglia`."""

from mglia_monai.cli import main

raise SystemExit(main())
