"""A run's log and figures. Both reach the disk at once, so that a killed run keeps them."""

import json
import threading


class Record:
    """Either path may be None."""

    def __init__(self, log_path=None, json_path=None):
        self.log_path, self._json_path = log_path, json_path
        self.figures, self._lock = {}, threading.Lock()
        if log_path:
            log_path.write_text("")

    def log(self, text):
        if self.log_path:
            with self.log_path.open("a") as log:
                print(text, file=log)

    def say(self, text):
        self.log(text)
        print(text, flush=True)

    def put(self, *keys, value):
        """Set ``figures[keys[0]][keys[1]]...``, and save."""
        with self._lock:
            section = self.figures
            for key in keys[:-1]:
                section = section.setdefault(key, {})
            # JSON has no NaN, so it becomes a string.
            section[keys[-1]] = json.loads(json.dumps(value), parse_constant=str)
            if self._json_path:
                draft = self._json_path.with_name(self._json_path.name + ".draft")
                draft.write_text(json.dumps(self.figures, indent=1))
                draft.replace(self._json_path)
