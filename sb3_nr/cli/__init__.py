"""The `sb3-nr` command line. Each command imports its dependencies when it runs, so that startup is fast."""
