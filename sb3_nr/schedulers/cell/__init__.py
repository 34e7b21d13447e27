"""The slot schedulers. Each reads a `GnbState`, and makes its `SlotGrants` through `sb3_nr.mac.allocator`.

The schedulers are `classical` (the published policies), `tuned`, `coordinated`, `learned` with `joint_learned`, and
`python_scheduler` for a user's function. `decision_process` is shared by `learned` and NRQoS-v0, and `joint` by
`coordinated` and `joint_learned`. The other modules are building blocks.
"""

from sb3_nr.schedulers.cell.offer import Offer

__all__ = ["Offer"]
