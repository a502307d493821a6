"""An entry point of a user's own, on verl's older trainer. Like DAPO's, it generates several times a step."""

from importlib import util
from pathlib import Path

import hydra
import ray
from verl.trainer import main_ppo_v0
from verl.trainer.main_ppo import run_ppo
from verl.trainer.ppo.ray_trainer import RayPPOTrainer

ATTEMPTS = 3


class ResamplingTrainer(RayPPOTrainer):
    def init_workers(self):
        super().init_workers()
        generate = self.async_rollout_manager.generate_sequences

        def best_of_several(prompts):
            attempts = [generate(prompts) for _ in range(ATTEMPTS)]
            print(f"generated {len(attempts)} times")
            return max(attempts, key=lambda batch: batch.batch["rm_scores"].sum(-1).std())

        self.async_rollout_manager.generate_sequences = best_of_several


class Runner(main_ppo_v0.BaseTaskRunner):
    def run(self, config):
        vars(main_ppo_v0)["RayPPOTrainer"] = ResamplingTrainer
        main_ppo_v0.TaskRunner.__ray_actor_class__.run(self, config)


@hydra.main(str(Path(util.find_spec("verl").origin).parent / "trainer/config"), "ppo_trainer", None)
def main(config):
    from harness.own_recipe import Runner  # by its name, which Ray's workers can import

    run_ppo(config, task_runner_class=ray.remote(num_cpus=1)(Runner))


if __name__ == "__main__":
    main()
