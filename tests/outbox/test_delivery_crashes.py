import random
import re
from collections import Counter
from datetime import timedelta

from clawback.outbox.sending import get_outbox_health
from clawback.outbox.store import enqueue_messages
from tests.support.home import NOW, Command
from tests.support.owner import build_message

KILL_POINT_COUNT = 30  # the approximate number of kill points in one run


def test_delivers_500_messages_exactly_once_despite_kills_and_outages(home, plugin, run_forked, use_fork_server):
    home.write_config({"delivery": {"maxPerDay": -1}, "push": {"maxPerDay": 10}})
    random_generator, now, kill_count = random.Random(7), NOW, 0
    for first_index in range(0, 500, 20):
        now += timedelta(minutes=5)
        enqueue_messages(
            home.create_context(now=now),
            [
                build_message(index, priority=random_generator.randint(1, 5))
                for index in range(first_index, first_index + 20)
            ],
        )
        fault = random_generator.choice(["kill", "kill", "kill after a send", "outage", "outage midway", "none"])
        plugin.after_send = plugin.remove_socket if fault == "outage midway" else lambda: None
        if fault == "outage":
            plugin.stop_server()
        if fault == "kill after a send":
            process = home.start_program("drain-deliveries", now=now)
            plugin.after_send = process.kill
            process.communicate()
            kill_count += process.returncode == -9
        else:
            kill_point = random_generator.randrange(KILL_POINT_COUNT) if fault == "kill" else None
            kill_count += run_forked(home, Command("drain-deliveries", now=now), kill_at=kill_point)[0].code == -9
        plugin.stop_server()  # a restart clears the host's idempotency keys
        plugin.start_server()

    plugin.after_send = lambda: None
    for _ in range(15):
        if get_outbox_health(home.create_context()).unsent_count:
            home.run_program("drain-deliveries", now=(now := now + timedelta(minutes=5)))
    delivery_counts = Counter(re.findall(r"github issue (\d+)", "\n".join(plugin.texts + plugin.relay_notes)))
    assert kill_count >= 3
    assert delivery_counts == Counter(map(str, range(500)))
    assert get_outbox_health(home.create_context()).unsent_count == 0
