from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Status(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    STATUS_IDLE: _ClassVar[Status]
    STATUS_START: _ClassVar[Status]
    STATUS_RUNNING: _ClassVar[Status]
    STATUS_TERMINATED: _ClassVar[Status]
    STATUS_TRUNCATED: _ClassVar[Status]
    STATUS_HELD: _ClassVar[Status]

class Reason(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    REASON_NONE: _ClassVar[Reason]
    REASON_OWN: _ClassVar[Reason]
    REASON_EXPLORING: _ClassVar[Reason]
    REASON_COPIED: _ClassVar[Reason]
    REASON_WATCHING: _ClassVar[Reason]
STATUS_IDLE: Status
STATUS_START: Status
STATUS_RUNNING: Status
STATUS_TERMINATED: Status
STATUS_TRUNCATED: Status
STATUS_HELD: Status
REASON_NONE: Reason
REASON_OWN: Reason
REASON_EXPLORING: Reason
REASON_COPIED: Reason
REASON_WATCHING: Reason

class Request(_message.Message):
    __slots__ = ("stream_id", "sequence", "open", "step", "show", "discard", "close", "bandit")
    STREAM_ID_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    OPEN_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    SHOW_FIELD_NUMBER: _ClassVar[int]
    DISCARD_FIELD_NUMBER: _ClassVar[int]
    CLOSE_FIELD_NUMBER: _ClassVar[int]
    BANDIT_FIELD_NUMBER: _ClassVar[int]
    stream_id: str
    sequence: int
    open: Open
    step: Step
    show: Show
    discard: Discard
    close: Close
    bandit: BanditMove
    def __init__(self, stream_id: _Optional[str] = ..., sequence: _Optional[int] = ..., open: _Optional[_Union[Open, _Mapping]] = ..., step: _Optional[_Union[Step, _Mapping]] = ..., show: _Optional[_Union[Show, _Mapping]] = ..., discard: _Optional[_Union[Discard, _Mapping]] = ..., close: _Optional[_Union[Close, _Mapping]] = ..., bandit: _Optional[_Union[BanditMove, _Mapping]] = ...) -> None: ...

class Open(_message.Message):
    __slots__ = ("drive", "demonstrate", "play", "resume_after")
    DRIVE_FIELD_NUMBER: _ClassVar[int]
    DEMONSTRATE_FIELD_NUMBER: _ClassVar[int]
    PLAY_FIELD_NUMBER: _ClassVar[int]
    RESUME_AFTER_FIELD_NUMBER: _ClassVar[int]
    drive: Drive
    demonstrate: Demonstrate
    play: Play
    resume_after: int
    def __init__(self, drive: _Optional[_Union[Drive, _Mapping]] = ..., demonstrate: _Optional[_Union[Demonstrate, _Mapping]] = ..., play: _Optional[_Union[Play, _Mapping]] = ..., resume_after: _Optional[int] = ...) -> None: ...

class Drive(_message.Message):
    __slots__ = ("agent", "environments", "frozen", "can_hold", "max_epsilon", "action_repeat")
    AGENT_FIELD_NUMBER: _ClassVar[int]
    ENVIRONMENTS_FIELD_NUMBER: _ClassVar[int]
    FROZEN_FIELD_NUMBER: _ClassVar[int]
    CAN_HOLD_FIELD_NUMBER: _ClassVar[int]
    MAX_EPSILON_FIELD_NUMBER: _ClassVar[int]
    ACTION_REPEAT_FIELD_NUMBER: _ClassVar[int]
    agent: str
    environments: int
    frozen: bool
    can_hold: bool
    max_epsilon: float
    action_repeat: int
    def __init__(self, agent: _Optional[str] = ..., environments: _Optional[int] = ..., frozen: bool = ..., can_hold: bool = ..., max_epsilon: _Optional[float] = ..., action_repeat: _Optional[int] = ...) -> None: ...

class Demonstrate(_message.Message):
    __slots__ = ("dataset", "spaces")
    DATASET_FIELD_NUMBER: _ClassVar[int]
    SPACES_FIELD_NUMBER: _ClassVar[int]
    dataset: str
    spaces: str
    def __init__(self, dataset: _Optional[str] = ..., spaces: _Optional[str] = ...) -> None: ...

class Play(_message.Message):
    __slots__ = ("agent", "settings")
    AGENT_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    agent: str
    settings: str
    def __init__(self, agent: _Optional[str] = ..., settings: _Optional[str] = ...) -> None: ...

class BanditMove(_message.Message):
    __slots__ = ("new_bandit", "arms", "rewards", "teacher", "choose")
    NEW_BANDIT_FIELD_NUMBER: _ClassVar[int]
    ARMS_FIELD_NUMBER: _ClassVar[int]
    REWARDS_FIELD_NUMBER: _ClassVar[int]
    TEACHER_FIELD_NUMBER: _ClassVar[int]
    CHOOSE_FIELD_NUMBER: _ClassVar[int]
    new_bandit: bool
    arms: _containers.RepeatedScalarFieldContainer[int]
    rewards: _containers.RepeatedScalarFieldContainer[float]
    teacher: str
    choose: bool
    def __init__(self, new_bandit: bool = ..., arms: _Optional[_Iterable[int]] = ..., rewards: _Optional[_Iterable[float]] = ..., teacher: _Optional[str] = ..., choose: bool = ...) -> None: ...

class Beliefs(_message.Message):
    __slots__ = ("alpha", "beta", "experience")
    class ExperienceEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    ALPHA_FIELD_NUMBER: _ClassVar[int]
    BETA_FIELD_NUMBER: _ClassVar[int]
    EXPERIENCE_FIELD_NUMBER: _ClassVar[int]
    alpha: _containers.RepeatedScalarFieldContainer[float]
    beta: _containers.RepeatedScalarFieldContainer[float]
    experience: _containers.ScalarMap[str, float]
    def __init__(self, alpha: _Optional[_Iterable[float]] = ..., beta: _Optional[_Iterable[float]] = ..., experience: _Optional[_Mapping[str, float]] = ...) -> None: ...

class Step(_message.Message):
    __slots__ = ("statuses", "observations", "rewards", "actions", "masks", "after_gap", "continuous_actions", "corrected", "missed_deadlines")
    STATUSES_FIELD_NUMBER: _ClassVar[int]
    OBSERVATIONS_FIELD_NUMBER: _ClassVar[int]
    REWARDS_FIELD_NUMBER: _ClassVar[int]
    ACTIONS_FIELD_NUMBER: _ClassVar[int]
    MASKS_FIELD_NUMBER: _ClassVar[int]
    AFTER_GAP_FIELD_NUMBER: _ClassVar[int]
    CONTINUOUS_ACTIONS_FIELD_NUMBER: _ClassVar[int]
    CORRECTED_FIELD_NUMBER: _ClassVar[int]
    MISSED_DEADLINES_FIELD_NUMBER: _ClassVar[int]
    statuses: _containers.RepeatedScalarFieldContainer[Status]
    observations: bytes
    rewards: _containers.RepeatedScalarFieldContainer[float]
    actions: _containers.RepeatedScalarFieldContainer[int]
    masks: bytes
    after_gap: bool
    continuous_actions: _containers.RepeatedScalarFieldContainer[float]
    corrected: bool
    missed_deadlines: int
    def __init__(self, statuses: _Optional[_Iterable[_Union[Status, str]]] = ..., observations: _Optional[bytes] = ..., rewards: _Optional[_Iterable[float]] = ..., actions: _Optional[_Iterable[int]] = ..., masks: _Optional[bytes] = ..., after_gap: bool = ..., continuous_actions: _Optional[_Iterable[float]] = ..., corrected: bool = ..., missed_deadlines: _Optional[int] = ...) -> None: ...

class Show(_message.Message):
    __slots__ = ("observations", "actions", "starts_episode", "continuous_actions")
    OBSERVATIONS_FIELD_NUMBER: _ClassVar[int]
    ACTIONS_FIELD_NUMBER: _ClassVar[int]
    STARTS_EPISODE_FIELD_NUMBER: _ClassVar[int]
    CONTINUOUS_ACTIONS_FIELD_NUMBER: _ClassVar[int]
    observations: bytes
    actions: _containers.RepeatedScalarFieldContainer[int]
    starts_episode: bool
    continuous_actions: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, observations: _Optional[bytes] = ..., actions: _Optional[_Iterable[int]] = ..., starts_episode: bool = ..., continuous_actions: _Optional[_Iterable[float]] = ...) -> None: ...

class Discard(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Close(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Reply(_message.Message):
    __slots__ = ("sequence", "durable", "actions", "reasons", "teachers", "policy_version", "error", "beliefs", "trust", "continuous_actions")
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    DURABLE_FIELD_NUMBER: _ClassVar[int]
    ACTIONS_FIELD_NUMBER: _ClassVar[int]
    REASONS_FIELD_NUMBER: _ClassVar[int]
    TEACHERS_FIELD_NUMBER: _ClassVar[int]
    POLICY_VERSION_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    BELIEFS_FIELD_NUMBER: _ClassVar[int]
    TRUST_FIELD_NUMBER: _ClassVar[int]
    CONTINUOUS_ACTIONS_FIELD_NUMBER: _ClassVar[int]
    sequence: int
    durable: int
    actions: _containers.RepeatedScalarFieldContainer[int]
    reasons: _containers.RepeatedScalarFieldContainer[Reason]
    teachers: _containers.RepeatedScalarFieldContainer[int]
    policy_version: int
    error: Error
    beliefs: Beliefs
    trust: _containers.RepeatedScalarFieldContainer[float]
    continuous_actions: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, sequence: _Optional[int] = ..., durable: _Optional[int] = ..., actions: _Optional[_Iterable[int]] = ..., reasons: _Optional[_Iterable[_Union[Reason, str]]] = ..., teachers: _Optional[_Iterable[int]] = ..., policy_version: _Optional[int] = ..., error: _Optional[_Union[Error, _Mapping]] = ..., beliefs: _Optional[_Union[Beliefs, _Mapping]] = ..., trust: _Optional[_Iterable[float]] = ..., continuous_actions: _Optional[_Iterable[float]] = ...) -> None: ...

class Error(_message.Message):
    __slots__ = ("code", "message", "field")
    CODE_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    FIELD_FIELD_NUMBER: _ClassVar[int]
    code: str
    message: str
    field: str
    def __init__(self, code: _Optional[str] = ..., message: _Optional[str] = ..., field: _Optional[str] = ...) -> None: ...
