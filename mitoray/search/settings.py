"""The searchers by name."""

from typing import Literal

from pydantic import Field, field_validator

from mitoray.common.settings import Settings
from mitoray.search.ahba import AHBA, PaperAHBA
from mitoray.search.cboa import CBOA, PaperBOA, PaperCBOA
from mitoray.search.swarm import RandomSearch, Swarm

SWARMS: dict[str, type[Swarm]] = {
    "ahba": AHBA,
    "cboa": CBOA,
    "ahba-paper": PaperAHBA,
    "cboa-paper": PaperCBOA,
    "boa-paper": PaperBOA,
    "random": RandomSearch,
}


class SearchSettings(Settings):
    name: Literal["ahba", "cboa", "ahba-paper", "cboa-paper", "boa-paper", "random", "none"] = (
        "ahba"
    )
    trials: int = Field(20, ge=1)
    folds: int = Field(3, ge=2)
    agents: int = Field(6, ge=3)
    chaotic_map: Literal[
        "logistic", "sine", "tent", "gauss", "sinusoidal", "singer", "iterative", "circle"
    ] = "logistic"
    stop_early: bool = True
    averaged: int = Field(8, ge=1, le=64)
    fixed: tuple[str, ...] = ()

    @field_validator("fixed", mode="before")
    @classmethod
    def _single_name(cls, value: object) -> object:
        return [value] if isinstance(value, str) else value

    @property
    def identity(self) -> dict[str, object]:
        """For keys. The rarer settings count only when changed."""
        always = self.model_dump(exclude={"stop_early", "averaged", "fixed"})
        return always | self.model_dump(exclude_defaults=True)

    @property
    def label(self) -> str:
        """What the journal calls this search: its name, and any unusual option."""
        unusual = self.model_dump(include={"agents", "chaotic_map"}, exclude_defaults=True)
        return " ".join([self.name, *(f"{key}={value}" for key, value in unusual.items())])

    def options(self) -> dict[str, int | str]:
        """The arguments of this search's swarm."""
        chaotic = issubclass(SWARMS[self.name], PaperCBOA)
        extra: dict[str, int | str] = {"chaotic_map": self.chaotic_map} if chaotic else {}
        return {"agents": self.agents, "budget": self.trials, **extra}
