from integration.wiring.scoring import scoring  # noqa: F401 (fixture)
from integration.wiring.served import start, watcher  # noqa: F401 (fixtures)
from integration.wiring.served_fast import route, start_fast  # noqa: F401 (fixtures)
