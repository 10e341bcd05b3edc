"""What every layer of the package needs: checks, devices, ranks and optional imports."""
