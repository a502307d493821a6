"""Times the driver's calls in a job under any rollout, and resumes each checkpoint at once. verl imports it."""

import json
import os
import time

from verl_sglang_fast.import_hooks import after_import

TIMES = "TEST_TIMES"
"""The variable that names the file, which gets a line of JSON for each call."""


def timed(what, function):
    def call(*args, **kwargs):
        started = time.perf_counter()
        result = function(*args, **kwargs)
        with open(os.environ[TIMES], "a") as times:
            times.write(json.dumps({"what": what, "s": time.perf_counter() - started}) + "\n")
        return result

    return call


@after_import("verl.trainer.ppo.v1.trainer_base")
def _time_the_driver(module):
    verls_init = module.PPOTrainer.init

    def init(self):
        """On the object, so that the times include whatever a subclass adds."""
        save = timed("save", self._save_checkpoint)

        def save_and_resume():
            save()
            self.config.trainer.resume_mode = "auto"
            timed("resume", self._load_checkpoint)()

        self._save_checkpoint = save_and_resume
        self.on_sample_end = timed("sleep", self.on_sample_end)
        self.on_step_end = timed("update", self.on_step_end)
        self.on_init_end = timed("first sync", self.on_init_end)
        timed("start", verls_init)(self)

    module.PPOTrainer.init = init
