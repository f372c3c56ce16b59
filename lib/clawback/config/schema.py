"""The schema of `clawback.json`. The field descriptions are the source of the config reference."""

import re
from datetime import time, timedelta
from typing import Annotated, Any, Literal, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    WithJsonSchema,
    field_validator,
    model_validator,
)
from pydantic.alias_generators import to_camel

from clawback.config.schedule import Weekday, normalize_cron_expression, parse_time, parse_weekday
from clawback.core.records import normalize_name


class ConfigSection(BaseModel):
    """Keys are camelCase in the file and snake_case in code."""

    model_config = ConfigDict(alias_generator=to_camel, extra="forbid", frozen=True, defer_build=True)


_STRING_SCHEMA = WithJsonSchema({"type": "string"})
WeekdayName = Annotated[Weekday, BeforeValidator(parse_weekday), _STRING_SCHEMA]
TimeOfDay = Annotated[
    time, BeforeValidator(parse_time), PlainSerializer(lambda time_of_day: f"{time_of_day:%H:%M}"), _STRING_SCHEMA
]


class ActiveHours(ConfigSection):
    """Any value passes validation. The programs use the default in place of an invalid one."""

    start: Annotated[Any, _STRING_SCHEMA] = Field(
        "08:00", description="When thinking and messages may begin, such as '8am'."
    )
    end: Annotated[Any, _STRING_SCHEMA] = Field(
        "20:00", description="Their last minute. Before `start`, it spans midnight."
    )
    timezone: Annotated[Any, WithJsonSchema({"type": ["string", "null"]})] = Field(
        None, description="Such as 'Europe/Paris'. Unset: the host's `agents.defaults.userTimezone`, or the system's."
    )


def _validate_pattern(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"{pattern!r} is not a regular expression ({error})") from error
    return pattern


TierName = Literal["act", "propose", "ask", "explore"]
TIERS: tuple[TierName, ...] = get_args(TierName)  # in descending order of autonomy
Tier = Annotated[TierName, BeforeValidator(normalize_name)]
Domain = Annotated[str, BeforeValidator(normalize_name), Field(min_length=1)]
DomainPatterns = dict[Annotated[str, AfterValidator(_validate_pattern)], Domain]
Priority = Annotated[int, Field(ge=1, le=5)]
READ_ONLY_TOOLS = ["read", "memory_search", "memory_get"]


class AutonomyConfig(ConfigSection):
    default_tier: Tier = Field("propose", description="The tier of a new pair, and of any while learning is off.")
    domain_floors: dict[Domain, Tier] = Field({}, description="The highest tier allowed in each domain.")
    offer_after: int = Field(5, ge=0, description="Acceptances in a row that earn an offer of more autonomy. 0: never.")
    proposal_expiry_days: float = Field(7, gt=0, description="A proposal this old is neither routed nor delivered.")

    @property
    def proposal_expiry(self) -> timedelta:
        return timedelta(days=self.proposal_expiry_days)


class LearningConfig(ConfigSection):
    enabled: bool = Field(True, description="Ask how much initiative is wanted wherever trust is low.")
    confidence_drop_threshold: float = Field(0.4, ge=0, le=1, description="Trust below this confidence is low.")
    recalibrate_on_new_domain: bool = Field(
        True, description="A pair with no feedback yet starts in learning. Off: it starts at `autonomy.defaultTier`."
    )


class InvestigationConfig(ConfigSection):
    enabled: bool = Field(True, description="Test hunches in a read-only run before raising them.")
    max_per_day: int = Field(3, ge=0, description="Maximum investigations in a day.")
    min_priority: Priority = Field(3, description="The lowest priority of a hunch that is investigated.")
    timeout_sec: float = Field(120, gt=0, description="How long one investigation may take.")
    tools: list[str] = Field(READ_ONLY_TOOLS, description="The only tools that the host lets an investigation use.")


class ActConfig(ConfigSection):
    execute: bool = Field(True, description="Run acts in isolation. Off: the main conversation is asked to do them.")
    timeout_sec: float = Field(300, gt=0, description="How long one act may take.")
    max_per_day: int = Field(5, ge=0, description="Maximum acts in a day. Further ones are only proposed.")
    tools: list[str] = Field(
        [*READ_ONLY_TOOLS, "write", "edit"], description="The tools of an act in a domain without a list of its own."
    )
    domain_tools: dict[Domain, list[str]] = Field(
        {}, description="The tools of acts in each domain, such as `{github: ['read', 'exec']}`."
    )


class DestinationConfig(ConfigSection):
    session_key: str | None = Field(
        None,
        description="The owner's direct session, such as `agent:main:telegram:direct:1001`. It names their address "
        "when `delivery.target` is unset. A key without an address, such as `agent:main:main`, has no effect.",
    )


class DeliveryConfig(DestinationConfig):
    target: str | None = Field(
        None,
        description="Where messages go, such as `telegram:1001`. On Discord, Mattermost, Slack and Teams, write a "
        "person as in `discord:user:123`. Unset: the host's first `commands.ownerAllowFrom`.",
    )
    account_id: str | None = Field(None, description="The channel's account that sends, if it has several.")
    max_per_cycle: int = Field(1, ge=0, description="Items put before the next turn in one run. The rest are sent.")
    max_per_day: int = Field(
        12, description="The daily budget of attention, in items. The rest wait for the digest. Negative: no limit."
    )
    max_calibrate_per_day: int = Field(3, description="How many of those may be in learning. Negative: no limit.")
    dedupe_window_hours: float = Field(72, ge=0, description="How long a repeat stays quiet.")
    dismissed_quiet_days: float = Field(30, ge=0, description="How long what the owner turned down stays quiet.")

    @field_validator("target")
    @classmethod
    def _validate_target(cls, target: str | None) -> str | None:
        if target is not None and not re.fullmatch(r"[\w-]+:\S+", target):
            raise ValueError(f"{target!r} is not a channel and an address, such as 'telegram:1001'")
        return target


class PushConfig(ConfigSection):
    enabled: bool = Field(True, description="Send pressing items at once, without waiting for the owner to write.")
    max_per_day: int = Field(6, ge=0, description="Maximum pushes in a day. The digest is free.")
    min_priority: Priority = Field(4, description="The lowest priority that is pushed.")


class DigestConfig(ConfigSection):
    enabled: bool = Field(True, description="Send a weekly digest.")
    day: WeekdayName = Field("friday", description="Its day, such as 'Fri'.")
    time: TimeOfDay = Field(time(17), description="Its time, such as '5pm' or '17:45'.")


_IMPORTED_DESCRIPTION = "Sapience's file of this name, which is imported once."


class WatchConfig(ConfigSection):
    max_checks_per_run: int = Field(2, ge=0, description="Maximum watches that one run reads with the model.")
    timeout_sec: float = Field(120, gt=0, description="How long one reading may take.")
    tools: list[str] = Field(
        [*READ_ONLY_TOOLS, "web_fetch", "web_search"], description="The only tools that the host lets a reading use."
    )
    report_after_failures: int = Field(3, ge=1, description="Tell the owner after this many failed readings in a row.")


class SkillProposalsConfig(ConfigSection):
    min_conversations: int = Field(3, ge=2, description="Conversations in which a sequence of tool calls must recur.")
    lookback_days: float = Field(30, gt=0, description="How far back such sequences are counted.")


class OutputConfig(ConfigSection):
    calibration_path: str = Field("sapience/calibration.json", description="The trust profile.")
    events_path: str = Field("sapience/events.jsonl", description="The event log of initiative.")
    action_log_path: str = Field("sapience/action-log.md", description="What was done unasked, for reading.")
    dashboard_path: str = Field("sapience/dashboard.md", description="The dashboard.")
    hypotheses_path: str = Field("sapience/hypotheses.json", description="The ledger of hunches.")
    watches_path: str = Field("sapience/watches.json", description="Watches and their readings.")
    skill_proposals_path: str = Field("sapience/skill-proposals.json", description="The ledger of skill proposals.")
    skill_proposals_doc_path: str = Field("skill-proposals.md", description="Skill proposals, for reading.")
    processed_passes_path: str = Field("sapience/processed-passes.json", description=_IMPORTED_DESCRIPTION)
    delivered_ledger_path: str = Field("sapience/delivered-ledger.json", description=_IMPORTED_DESCRIPTION)
    pending_deliveries_path: str = Field("sapience/pending-deliveries.json", description=_IMPORTED_DESCRIPTION)
    push_state_path: str = Field("sapience/push-state.json", description=_IMPORTED_DESCRIPTION)
    calibrate_state_path: str = Field("sapience/calibrate-state.json", description=_IMPORTED_DESCRIPTION)
    investigation_state_path: str = Field("sapience/investigation-state.json", description=_IMPORTED_DESCRIPTION)


class ProactiveThinking(ConfigSection):
    proposals_path: str | None = Field(
        None, description="The passes that are routed. Unset: `thinking.output.proposalsPath`."
    )


class RouterConfig(ConfigSection):
    """The keys of initiative, which are at the top level of the file."""

    active_hours: ActiveHours = Field(default_factory=ActiveHours)
    schedule: str = Field("*/15 * * * *", description="When the jobs of initiative run, as in cron.")
    autonomy: AutonomyConfig = Field(default_factory=AutonomyConfig)
    learning: LearningConfig = Field(default_factory=LearningConfig)
    domains: DomainPatterns = Field(
        {}, description="More domains: a regular expression, matched as whole words, and the domain that it means."
    )
    delivery: DeliveryConfig = Field(default_factory=DeliveryConfig)
    push: PushConfig = Field(default_factory=PushConfig)
    digest: DigestConfig = Field(default_factory=DigestConfig)
    investigation: InvestigationConfig = Field(default_factory=InvestigationConfig)
    act: ActConfig = Field(default_factory=ActConfig)
    watch: WatchConfig = Field(default_factory=WatchConfig)
    skill_proposals: SkillProposalsConfig = Field(default_factory=SkillProposalsConfig)
    skills_dirs: list[str] = Field([], description="More directories with installed skills.")
    proactive_thinking: ProactiveThinking = Field(default_factory=ProactiveThinking)
    output: OutputConfig = Field(default_factory=OutputConfig)


class SemanticDetection(ConfigSection):
    enabled: bool = Field(True, description="Have the model read messages for feedback. Off: only commands move trust.")
    min_length: int = Field(8, ge=0, description="With no question open, shorter messages are not read for feedback.")
    min_confidence: float = Field(0.6, ge=0, le=1, description="The model's less certain readings are left out.")


class FeedbackConfig(ConfigSection):
    memory_enabled: bool = Field(True, description="Leave a pointer to each correction in the agent's memory notes.")
    semantic_detection: SemanticDetection = Field(default_factory=SemanticDetection)
    domains: DomainPatterns = Field({}, description="Added to the top-level `domains`, for routing too.")
    log_path: str = Field("sapience/feedback.md", description="The feedback that was taken, for reading.")
    playbooks_path: str = Field("sapience/playbooks.json", description="Methods that the owner taught.")
    calibration_path: str | None = Field(None, description="Alias of `output.calibrationPath`.")
    events_path: str | None = Field(None, description="Alias of `output.eventsPath`.")


class ThinkingContext(ConfigSection):
    lookback_hours: float = Field(2, gt=0, description="How far back a pass is shown conversations that are not new.")
    max_context_tokens: int = Field(8000, ge=100, description="Maximum tokens of context in a pass.")


class ThinkingDelivery(DestinationConfig):
    heartbeat_trigger: bool = Field(True, description="While no router runs, deliver a pass's top items directly.")
    priority_threshold: Priority = Field(4, description="The lowest priority that is delivered that way.")
    max_proposals_per_heartbeat: int = Field(3, ge=0, description="Maximum items of a pass delivered that way.")


class NoticingConfig(ConfigSection):
    enabled: bool = Field(True, description="Look in long turns for oddities that are unrelated to the task.")
    min_turn_chars: int = Field(1500, ge=0, description="The shortest turn that is looked at.")
    cooldown_minutes: float = Field(15, ge=0, description="Minimum time between two sets of hunches from one session.")


class ThinkingLearning(ConfigSection):
    track_outcomes: bool = Field(True, description="Keep what became of each item.")
    adjust_prompt_based_on_signal: bool = Field(True, description="Show a pass how often each type is accepted.")
    bootstrap_days: float = Field(14, ge=0, description="Days of outcomes that are needed before that.")


class ThinkingOutput(ConfigSection):
    proposals_path: str = Field("proactive-thinking/proposals.jsonl", description="The passes, one a line.")
    log_path: str = Field("proactive-thinking/log.md", description="The passes, for reading.")
    tracker_path: str = Field("proactive-thinking/outcomes.json", description="What became of each item.")
    events_path: str | None = Field(None, description="Alias of `output.eventsPath`.")


class ThinkingConfig(ConfigSection):
    active_hours: ActiveHours | None = Field(None, description="Hours for thinking. Unset: the top-level ones.")
    context: ThinkingContext = Field(default_factory=ThinkingContext)
    cooldown_hours: float = Field(4, ge=0, description="Minimum time between two passes, unless a matter is urgent.")
    delivery: ThinkingDelivery = Field(default_factory=ThinkingDelivery)
    noticing: NoticingConfig = Field(default_factory=NoticingConfig)
    learning: ThinkingLearning = Field(default_factory=ThinkingLearning)
    schedule: str | None = Field(None, description="When `think-pass` runs, as in cron. Unset: the top-level one.")
    skills_dirs: list[str] = Field([], description="More directories with installed skills.")
    output: ThinkingOutput = Field(default_factory=ThinkingOutput)


class GoalsOutput(ConfigSection):
    goals_path: str = Field("goals/goals.json", description="The goals.")
    events_path: str | None = Field(None, description="Alias of `output.eventsPath`.")


class GoalsConfig(ConfigSection):
    active_hours: ActiveHours | None = Field(None, description="Hours for goals. Unset: the top-level ones.")
    weekly_check_in_day: WeekdayName = Field(
        "monday", description="The day of each active goal's status, such as 'Mon'."
    )
    weekly_check_in_time: TimeOfDay = Field(time(9), description="Its time, such as '9am'.")
    skills_dir: str = Field("skills", description="Where a goal's temporary skill is written.")
    inbox_path: str = Field("goals/inbox.md", description="Each new line of this file becomes a goal.")
    inbox_position_path: str = Field(
        "goals/inbox-position.json", description="How far Sapience had read the inbox, which is imported once."
    )
    schedule: str | None = Field(None, description="When `track-goals` runs, as in cron. Unset: the top-level one.")
    delivery: DestinationConfig = Field(default_factory=DestinationConfig)
    output: GoalsOutput = Field(default_factory=GoalsOutput)


class LessonsConfig(ConfigSection):
    output_dir: str = Field("skills/kayba-ace", description="Where the skillbook files are written.")
    publish_to_agents: bool = Field(
        True, description="Keep a block of publishable lessons in AGENTS.md. Off: a block there gains none."
    )
    agents_block_chars: int = Field(6000, ge=500, description="Maximum characters that block may take.")
    recall_chars: int = Field(1200, ge=100, description="Maximum characters of lessons in one hint.")
    stale_days: int = Field(180, ge=1, description="Archive a lesson that was neither needed nor confirmed this long.")
    brief_chars: int = Field(6000, ge=500, description="Maximum characters of the brief. Search serves the rest.")
    brief_chars_with_notes: int = Field(
        1500, ge=500, description="The same for a direct turn whose own notes state at least half of your wishes."
    )


class ModelConfig(ConfigSection):
    command: list[str] | None = Field(
        None,
        min_length=1,
        description="A program with arguments: the prompt on stdin, the answer on stdout. It wins over the rest.",
    )
    name: str | None = Field(
        None, description="A provider's model, as `provider/model`. It wins over ACE_MODEL and the host's model."
    )
    api_base: str | None = Field(None, description="The address of that provider or proxy, if not its usual one.")
    daily_tokens: int = Field(200_000, ge=0, description="Maximum tokens that all programs spend per agent and day.")
    answer_tokens: int = Field(4096, ge=1, description="Maximum tokens of one answer, where the backend has a limit.")
    timeout_seconds: float = Field(180, gt=0, description="How long one question may take, retries included.")
    retries: int = Field(3, ge=0, le=10, description="How often a failed call or unusable answer is tried again.")
    retry_wait_seconds: float = Field(1, ge=0, description="The wait before the first retry. It doubles each time.")
    concurrency: int = Field(
        1, ge=1, le=32, description="Calls that `ace-learn` makes at a time. A call does not see what the others teach."
    )
    window_chars: int = Field(48_000, ge=4000, description="Maximum characters of conversation log in one prompt.")


Location = Annotated[str, Field(min_length=1)]


class GateConfig(ConfigSection):
    enabled: bool = Field(True, description="With false, no incident opens and no rule blocks a call.")
    closure: Literal["quiet", "formal"] = Field(
        "quiet",
        description="With `formal`, the agent must admit a mistake in a four-part reply and save a lesson, and a reply "
        "can be held back. With `quiet`, an incident is only logged.",
    )
    max_revise_count: int = Field(
        2, ge=0, description="Under formal closure, the revisions and carry-overs of an incident before its bypass."
    )
    tool_failures: Literal["unrecovered", "all", "off"] = Field(
        "unrecovered",
        description="With `off`, no tool failure opens an incident. With `all`, formal closure also applies to a "
        "failure that the agent recovers from.",
    )
    check_claims: bool = Field(
        True, description="Have the model check the few replies that their calls may contradict, and tell the owner."
    )
    exempt_tools: list[str] = Field([], description="Tools whose failures the gate ignores.")
    harmless_exits: dict[str, list[int]] = Field(
        {}, description='More exit codes that are no failure, by program, such as `{"my-check": [1]}`.'
    )
    persistence_check_paths: list[Location] = Field(
        ["memory/FOREVER_LEARNING.md", ".learnings/LEARNINGS.md", ".learnings/ERRORS.md"],
        min_length=1,
        description="The files in which a new lesson counts as saved, relative to the workspace.",
    )
    event_log_relative_path: Location = Field(
        "memory/self-improvement-runtime-events.jsonl", description="The gate's event log, relative to the workspace."
    )
    learn_rules: bool = Field(
        True, description="Turn the owner's standing orders in chat into rules. Rules added by command hold either way."
    )


Stage = Literal["distill", "self-correction", "contradictions", "reflect", "consolidate", "ageing"]
STAGES: tuple[Stage, ...] = get_args(Stage)  # in the order in which they run
Profile = Literal["personal", "coding", "ops", "custom"]
Fraction = Annotated[float, Field(ge=0, le=1)]
_SESSIONS_DESCRIPTION = "Conversations that must support a change of this scope."
_AGENTS_DESCRIPTION = "Agents that must support it."
_CONFIDENCE_DESCRIPTION = "Minimum confidence of a new lesson of this scope."


class NightlyCycle(ConfigSection):
    schedule: str = Field("30 3 * * *", description="When `dream-run` runs, as in cron.")
    model: str | None = Field(None, description="The model for the night. The host's own model cannot be replaced.")


class CandidateStore(ConfigSection):
    enabled: bool = Field(False, description="Let candidates reach the lessons. Off: every run is a shadow run.")
    shadow: bool = Field(True, description="Only gate candidates, and record what would be promoted.")


class ShadowValidation(ConfigSection):
    enabled: bool = Field(True, description="Refuse to promote until the shadow runs have met these criteria.")
    min_shadow_runs: int = Field(7, ge=0, description="Minimum shadow runs that had new input.")
    min_would_promote_runs: int = Field(3, ge=0, description="Minimum shadow runs in which a new candidate passed.")
    max_quarantine_rate: Fraction = Field(0.5, description="Maximum fraction of runs with every candidate blocked.")
    max_failure_rate: Fraction = Field(0.2, description="Maximum fraction of runs that failed, or had a stage fail.")
    max_zero_candidate_rate: Fraction = Field(0.9, description="Maximum fraction of runs with no new candidate.")
    lookback_days: float = Field(30, gt=0, description="How far back shadow runs count.")


class AutoPromote(ConfigSection):
    enabled: bool = Field(False, description="Apply the candidates that pass, unless the run is in shadow.")
    require_provenance: bool = Field(True, description="Block a candidate that no conversation supports.")
    block_on_contradiction_worsening: bool = Field(True, description="Block a candidate that adds to a contradiction.")
    max_retire_share: Fraction = Field(0.1, description="Maximum fraction of the active lessons that one run retires.")
    shadow_validation: ShadowValidation = Field(default_factory=ShadowValidation)


class AutoRollback(ConfigSection):
    enabled: bool = Field(False, description="Roll a run back when outcomes fall after it.")
    observe_window_hours: float = Field(24, gt=0, description="How long a run is observed before it can be judged.")
    regression_threshold: float = Field(
        0.15, gt=0, le=2, description="The fall in effect (twice the success rate, less 1) that counts as harm."
    )


class SupportThreshold(ConfigSection):
    min_sessions: int = Field(1, ge=1, description=_SESSIONS_DESCRIPTION)
    min_agents: int = Field(1, ge=1, description=_AGENTS_DESCRIPTION)
    min_confidence: Fraction | None = Field(None, description=_CONFIDENCE_DESCRIPTION)


class AgentSupportThreshold(SupportThreshold):
    min_sessions: int = Field(2, ge=1, description=_SESSIONS_DESCRIPTION)


class UserSupportThreshold(AgentSupportThreshold):
    min_confidence: Fraction | None = Field(0.7, description=_CONFIDENCE_DESCRIPTION)


class GlobalSupportThreshold(SupportThreshold):
    min_sessions: int = Field(3, ge=1, description=_SESSIONS_DESCRIPTION)
    min_agents: int = Field(2, ge=1, description=_AGENTS_DESCRIPTION)


class Prevalence(ConfigSection):
    session: SupportThreshold = Field(default_factory=SupportThreshold)
    agent: AgentSupportThreshold = Field(default_factory=AgentSupportThreshold)
    user: UserSupportThreshold = Field(default_factory=UserSupportThreshold)
    global_: GlobalSupportThreshold = Field(default_factory=GlobalSupportThreshold, alias="global")
    personal_single_tenant: bool = Field(
        False, description="One person uses this gateway: `global` needs the conversations of `user`, and one agent."
    )


class PermissionBoundary(ConfigSection):
    target_scope: Literal["session", "agent", "user", "global"] = Field(
        "session", description="The widest scope that a run writes, and the narrowest that it reads."
    )
    enforce: bool = Field(True, description="With false, neither limit holds.")
    personal_mode: bool = Field(False, description="Every conversation is the owner's: neither limit holds.")


class Steering(ConfigSection):
    profile: Profile = Field(
        "personal",
        description="What to look for: `personal` (preferences, routines), `coding` (procedures, failures, rules), "
        "`ops` (monitoring, procedures; it blocks preferences) or `custom` (nothing preset). All but `custom` "
        "block one-off debugging.",
    )
    promote: list[str] = Field([], description="What to look for, in place of the profile's list.")
    ignore: list[str] = Field([], description="What to leave out and block, in place of the profile's list.")
    notes: str = Field("", max_length=4000, description="Your own words for the prompts.")


class DreamingConfig(ConfigSection):
    enabled: bool = Field(False, description="Schedule `dream-run` each night. It runs by hand either way.")
    skip_nightly_overlap: bool = Field(False, description="Deprecated, with no effect: no conversation is read twice.")
    promote_after_run: bool | None = Field(
        None, description="Try to promote straight after the stages. Unset: yes once live, unless `mode` is supervised."
    )
    mode: Literal["autonomous", "supervised"] = Field(
        "autonomous", description="`supervised` lists the runs and held lessons that wait for the owner."
    )
    compose: list[Stage] = Field(
        ["distill", "contradictions", "reflect", "consolidate"],
        description="The stages of a run. Their order is fixed.",
    )
    ageing: bool = Field(True, description="Add the stage that retires expired and long-unused lessons.")
    min_pattern_days: int = Field(3, ge=2, description="The different days on which a pattern must have been seen.")
    max_sessions: int = Field(20, ge=1, le=100, description="Maximum conversations that one run reads.")
    max_runtime_minutes: float = Field(30, gt=0, description="After this long, the remaining stages are skipped.")
    nightly_cycle: NightlyCycle = Field(default_factory=NightlyCycle)
    candidate_store: CandidateStore = Field(default_factory=CandidateStore)
    auto_promote: AutoPromote = Field(default_factory=AutoPromote)
    auto_rollback: AutoRollback = Field(default_factory=AutoRollback)
    prevalence: Prevalence = Field(default_factory=Prevalence)
    permission_boundary: PermissionBoundary = Field(default_factory=PermissionBoundary)
    steering: Steering = Field(default_factory=Steering)
    frequency: Any = Field(None, description="Deprecated alias of `nightlyCycle.schedule`.")
    model: Any = Field(None, description="Deprecated alias of `nightlyCycle.model`.")
    phases: Any = Field(None, description="Deprecated alias of `compose`.")
    execution: Any = Field(None, description="Deprecated, with no effect.")
    verbose_logging: Any = Field(None, description="Deprecated, with no effect.")

    @model_validator(mode="before")
    @classmethod
    def _migrate_deprecated_keys(cls, values: Any) -> Any:
        if not isinstance(values, dict) or not isinstance(nightly_cycle := values.get("nightlyCycle", {}), dict):
            return values
        converted_values = _convert_deprecated_values(
            values.get("frequency"), values.get("model"), values.get("phases")
        )
        compose_setting = {"compose": converted_values.pop("compose")} if "compose" in converted_values else {}
        return compose_setting | values | {"nightlyCycle": converted_values | nightly_cycle}

    @property
    def is_shadow(self) -> bool:
        """Return True unless the candidate store and `autoPromote` are enabled and `shadow` is false."""
        return not self.candidate_store.enabled or self.candidate_store.shadow or not self.auto_promote.enabled

    def list_deprecation_warnings(self) -> list[str]:
        """Return a message, with the fix, for each deprecated key that is set."""
        converted_values = _convert_deprecated_values(self.frequency, self.model, self.phases)
        phase_names = self.phases if isinstance(self.phases, list | dict) else [self.phases]
        unknown_stages = ", ".join(str(stage) for stage in phase_names if stage not in STAGES) or "none is named"
        renamed_keys = (
            ("frequency", "nightlyCycle.schedule", self.nightly_cycle.schedule, "the value is not a cron line"),
            ("model", "nightlyCycle.model", self.nightly_cycle.model, "the value is not a model's name"),
            ("phases", "compose", self.compose, f"expected a list of stages (unknown: {unknown_stages})"),
        )
        warnings = []
        for old_key, new_key, effective_value, reason in renamed_keys:
            if getattr(self, old_key) is None:
                continue
            if (value := converted_values.get(new_key.rpartition(".")[2])) is None:
                warnings.append(
                    f"`dreaming.{old_key}` has no effect: {reason}. Remove it, and set `dreaming.{new_key}`."
                )
            elif value != effective_value:
                warnings.append(f"`dreaming.{old_key}` has no effect, because `dreaming.{new_key}` is set. Remove it.")
            else:
                warnings.append(f"`dreaming.{old_key}` is an older key. Move its value to `dreaming.{new_key}`.")
        ignored_keys = {"execution": self.execution, "verboseLogging": self.verbose_logging}
        ignored_keys["skipNightlyOverlap"] = self.skip_nightly_overlap or None
        return warnings + [
            f"`dreaming.{key}` has no effect. Remove it."
            for key, ignored_value in ignored_keys.items()
            if ignored_value is not None
        ]


def _convert_deprecated_values(frequency: Any, model: Any, phases: Any) -> dict[str, Any]:
    """Return the valid values of the deprecated keys, by their current names."""
    validity_by_key = {
        "schedule": isinstance(frequency, str) and normalize_cron_expression(frequency),
        "model": isinstance(model, str) and model.strip(),
        "compose": isinstance(phases, list) and phases and all(stage in STAGES for stage in phases),
    }
    values = {"schedule": frequency, "model": model, "compose": phases}
    return {key: value for key, value in values.items() if validity_by_key[key]}


class Config(RouterConfig):
    """Clawback's settings. Every key is optional."""

    lessons: LessonsConfig = Field(default_factory=LessonsConfig)
    model: ModelConfig = Field(default_factory=ModelConfig)
    gate: GateConfig = Field(default_factory=GateConfig)
    dreaming: DreamingConfig = Field(default_factory=DreamingConfig)
    thinking: ThinkingConfig = Field(default_factory=ThinkingConfig)
    feedback: FeedbackConfig = Field(default_factory=FeedbackConfig)
    goals: GoalsConfig = Field(default_factory=GoalsConfig)

    @property
    def events_path(self) -> str:
        alias_values = self.thinking.output.events_path, self.feedback.events_path, self.goals.output.events_path
        return self._resolve_output_path("events_path", *alias_values)

    @property
    def calibration_path(self) -> str:
        return self._resolve_output_path("calibration_path", self.feedback.calibration_path)

    def _resolve_output_path(self, key: str, *alias_values: str | None) -> str:
        """Return `output.<key>` if it is set explicitly, else the first of `alias_values`, else the default."""
        value: str = getattr(self.output, key)
        return value if key in self.output.model_fields_set else next(filter(None, alias_values), value)
