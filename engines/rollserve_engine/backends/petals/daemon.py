"""How every libp2p daemon that we start behaves."""

from typing import Any

# By default it asks the router to open a port, has strangers dial it back, and looks for relays.
RETICENT: dict[str, Any] = {"nat_port_map": False, "auto_nat": False, "use_relay": False, "use_auto_relay": False}
