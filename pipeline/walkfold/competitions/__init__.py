"""Competition settings, presets and hooks."""

from walkfold.competitions.competition import Competition, CompetitionConfig, DatasetSchema
from walkfold.competitions.config import ApiConfig, DataConfig, SideTableConfig
from walkfold.competitions.frame_hooks import HOOKS, Hooks, hooks
from walkfold.competitions.presets import detect_preset, list_presets, load_preset
