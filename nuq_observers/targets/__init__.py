"""The runtimes. Each lists the formats that it holds, and writes them."""
