"""The part of Telegram's Bot API that the host's channel needs."""

import html
import itertools
import json
import re
import threading
import time

from tests.support.gateway.server import MockServer
from tests.support.waiting import wait_until

OWNER, STRANGER, GROUP = 1001, 1002, -500
MAIN_SESSION_GROUP = -600  # routed with `groupScope: "main"`
BOT = {"id": 1, "is_bot": True, "first_name": "Agent", "username": "agent_bot", "can_read_all_group_messages": True}


class FakeTelegram(MockServer):
    def __init__(self):
        super().__init__()
        self.edits = []  # the new text of each message that the bot has edited
        self.buttons = {}  # by label, of the bot's last message that had any: the message, and the callback data
        self._ids = itertools.count(1)
        self._updates = []
        self._updates_condition = threading.Condition()
        self.reset_state()

    def reset_state(self):
        self._sent_messages = []  # (chat, plain text, monotonic time) for each message from the bot
        self.error_status = None  # the HTTP status with which to reject `sendMessage`

    def queue_message(self, text, sender=OWNER, chat=None):
        """Queue `text` as an update for the bot, without blocking."""
        user = {"id": sender, "is_bot": False, "first_name": "Owner" if sender == OWNER else "Guest"}
        with self._updates_condition:
            self._updates.append(
                {"update_id": next(self._ids), "message": self._build_message(user, chat or sender, text)}
            )
            self._updates_condition.notify_all()

    def press_button(self, button, sender=OWNER):
        """Queue a callback query for `button`, a value of `buttons`, without blocking."""
        message, data = button
        user = {"id": sender, "is_bot": False, "first_name": "Owner" if sender == OWNER else "Guest"}
        query = {"id": str(next(self._ids)), "from": user, "message": message, "chat_instance": "1", "data": data}
        with self._updates_condition:
            self._updates.append({"update_id": next(self._ids), "callback_query": query})
            self._updates_condition.notify_all()

    def list_sent_texts(self, chat=OWNER, since=0):
        """Return the texts sent to `chat` at or after the monotonic time `since`. `reset_state` clears them."""
        return [text for recipient, text, sent_at in self._sent_messages if recipient == chat and sent_at >= since]

    def wait_for_text(self, text, timeout=60):
        """Wait until a message to the owner contains `text`, and return all matching messages."""
        return wait_until(
            lambda: [sent_text for sent_text in self.list_sent_texts() if text in sent_text],
            f"a message with {text!r}",
            timeout,
        )

    def _build_message(self, sender, chat, text):
        chat_info = {"id": chat, "type": "private"} if chat > 0 else {"id": chat, "type": "group", "title": "Team"}
        return {
            "message_id": next(self._ids),
            "date": int(time.time()),
            "from": sender,
            "chat": chat_info,
            "text": text,
        }

    def _poll_updates(self, params):
        with self._updates_condition:
            self._updates = [update for update in self._updates if update["update_id"] >= params.get("offset", 0)]
            self._updates_condition.wait_for(lambda: self._updates, min(params.get("timeout", 0), 2))
            return list(self._updates)

    def _record_message(self, params):
        chat, text = int(params["chat_id"]), params["text"]
        if params.get("parse_mode") == "HTML":
            text = html.unescape(re.sub(r"<[^>]+>", "", text))
        message = self._build_message(BOT, chat, text)
        if keyboard := params.get("reply_markup", {}).get("inline_keyboard"):
            self.buttons = {button["text"]: (message, button["callback_data"]) for row in keyboard for button in row}
        self._sent_messages.append((chat, text, time.monotonic()))
        return message

    def handle_request(self, path, body):
        methods = {
            "getMe": lambda _: BOT,
            "getWebhookInfo": lambda _: {"url": "", "pending_update_count": 0},
            "getUpdates": self._poll_updates,
            "sendMessage": self._record_message,
            "editMessageText": lambda params: self.edits.append(params["text"]) or True,
        }
        if self.error_status and path.endswith("/sendMessage"):
            error = {"ok": False, "error_code": self.error_status, "description": "scripted outage"}
            return self.error_status, "application/json", json.dumps(error)
        method = methods.get(path.rsplit("/", 1)[-1], lambda _: True)
        return 200, "application/json", json.dumps({"ok": True, "result": method(json.loads(body or "{}"))})
