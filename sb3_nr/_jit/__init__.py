"""Support for compiled code: numba decorators, record types, state tables and the compiled MLP."""
