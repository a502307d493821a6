"""Times the driver's calls in a job under any rollout, and resumes each checkpoint at once. verl imports it."""

from verl_sglang_fast.cli.bench.events import span
from verl_sglang_fast.import_hooks import after_import


@after_import("verl.trainer.ppo.v1.trainer_base")
def _time_the_driver(module):
    verls_init = module.PPOTrainer.init

    def init(self):
        """On the object, so that the times include whatever a subclass adds."""
        save = span("save")(self._save_checkpoint)

        def save_and_resume():
            save()
            self.config.trainer.resume_mode = "auto"
            with span("resume"):
                self._load_checkpoint()

        self._save_checkpoint = save_and_resume
        self.on_sample_end = span("sleep")(self.on_sample_end)
        self.on_step_end = span("update")(self.on_step_end)
        self.on_init_end = span("first sync")(self.on_init_end)
        with span("start"):
            verls_init(self)

    module.PPOTrainer.init = init
