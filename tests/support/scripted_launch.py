"""`stoker serve`, with the scripted scheduler process in place of the real one."""

import sys
from dataclasses import replace

from stoker.cli import command, main
from stoker.launcher import workers


def plan_workers(settings):
    real = workers.plan_workers(settings)
    module = "tests.support.scripted_scheduler"
    return replace(real, schedulers=[replace(each, module=module) for each in real.schedulers])


if __name__ == "__main__":
    command.plan_workers = plan_workers
    sys.exit(main.main(["serve", *sys.argv[1:]]))
