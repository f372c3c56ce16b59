"""One fault case for every program, subcommand and tool that writes."""

import shutil

from clawback.admin.job_runs import JOB_RUNS
from tests.support.fault_cases_initiative import INITIATIVE_CASES
from tests.support.fault_cases_learning import LEARNING_CASES, list_published_records, prepare_lesson_addition
from tests.support.fault_environment import INPUT_NAMES, FaultCase
from tests.support.home import Command
from tests.support.installation import install_fake_executables


def build_pause_case(verb, setup_verb):
    def prepare_command(environment, input_name):
        environment.run_checked(prepare_lesson_addition(environment, input_name))
        environment.run_checked(Command("clawback", setup_verb))
        return Command("clawback", verb)

    return FaultCase(
        f"clawback {verb}",
        prepare_command,
        lambda environment: [*list_published_records(environment), environment.ctx.paused_flag.exists()],
    )


def prepare_job(_environment, input_name):
    return Command(
        "clawback", "job", ("check-watches", "track-goals", "drain-deliveries")[INPUT_NAMES.index(input_name)]
    )


def list_completed_jobs(environment):
    return [name for name, run in JOB_RUNS.read_state(environment.ctx).jobs.items() if run.last_success]


def prepare_report(environment, input_name):
    environment.run_checked(prepare_lesson_addition(environment, input_name))
    return Command("clawback", "report")


def list_report_records(environment):
    report_html = (environment.workspace / ".clawback/report.html").read_text()
    # A single record, because the page may omit a store that is unreadable.
    return [
        (*(input_name in report_html for input_name in INPUT_NAMES), "</html>" in report_html),
        *list_published_records(environment),
    ]


def prepare_install(environment, input_name):
    crontab = install_fake_executables(environment)
    if input_name == INPUT_NAMES[0]:
        crontab.table.write_text("0 7 * * * water-the-ferns\n")
    else:
        environment.run_checked(Command("clawback", "uninstall", "--yes"))
    return Command("clawback", "install", "--yes", "--scheduler", "cron")


def prepare_uninstall(environment, input_name):
    environment.run_checked(prepare_install(environment, input_name))
    return Command("clawback", "uninstall", "--yes")


def list_installed_records(environment):
    hooks = [path.name for path in environment.state.glob("hooks/*/*")]
    return [*list_published_records(environment), *hooks, *(environment.root / "bin/table").read_text().splitlines()]


def prepare_doctor_fix(environment, input_name):
    if input_name == INPUT_NAMES[0]:
        environment.run_checked(prepare_install(environment, input_name))
    if (hook := environment.state / "hooks/clawback-sweep").exists():
        shutil.rmtree(hook)
    (environment.root / "bin/table").write_text("0 7 * * * water-the-ferns\n")
    return Command("clawback", "doctor", "--fix")


FAULT_CASES = [
    *LEARNING_CASES,
    *INITIATIVE_CASES,
    FaultCase("clawback report", prepare_report, list_report_records),
    FaultCase("clawback install", prepare_install, list_installed_records),
    FaultCase("clawback uninstall", prepare_uninstall, list_installed_records),
    FaultCase("clawback doctor --fix", prepare_doctor_fix, list_installed_records),
    build_pause_case("pause", setup_verb="resume"),
    build_pause_case("resume", setup_verb="pause"),
    FaultCase("clawback job", prepare_job, list_completed_jobs),
]
