"""Each training method's own keys. `implementation` names its trainer, which only the job imports."""

from typing import Annotated, Literal, Self

from pydantic import model_validator

from fairl_steps.core.settings.base import Names, Untracked, as_list, key, problem, shorthand
from fairl_steps.core.settings.rl import Rl
from fairl_steps.core.settings.training import METHODS, Overlong, Stage

DpoLoss = Literal[
    "sigmoid", "sigmoid_norm", "hinge", "ipo", "exo_pair", "nca_pair", "robust", "bco_pair", "sppo_hard", "aot",
    "aot_unpaired", "apo_zero", "apo_down", "discopop", "udpo", "sft",
]  # fmt: skip
GrpoLoss = Literal["grpo", "dapo", "dr_grpo", "bnpo", "cispo", "sapo", "luspo", "vespo"]


@METHODS.register
class Sft(Stage):
    """Supervised fine-tuning on replies or raw text."""

    implementation = "fairl_steps.train.sft:SftTrainer"
    learning_rates = (2e-5, 2e-4)
    allows_dropout = allows_tensor_parallel = True

    method: Literal["sft"]
    loss_type: Literal["nll", "dft"] = key("nll", "TRL's loss.")
    overlong: Overlong = key(
        "truncate", "What happens to a reply that passes `max_length`. Raw text is split, and loses nothing."
    )
    add_tokens: Names = key([], "Tokens to add to the vocabulary. With `lora`, the embeddings are then trained too.")

    @property
    def overlong_rows(self) -> Overlong:
        return self.overlong

    @property
    def new_tokens(self) -> list[str]:
        return self.add_tokens


@METHODS.register
class Dpo(Stage):
    """Direct preference optimisation. The reference is the model named in `from`."""

    implementation = "fairl_steps.train.dpo:DpoTrainer"
    metrics = ("rewards/accuracies", "loss", "rewards/margins", "rewards/chosen", "logps/chosen")
    learning_rates = (1e-6, 1e-5)
    allows_tensor_parallel = True

    method: Literal["dpo"]
    beta: float = key(0.1, "How firmly the model is held to the reference.", gt=0)
    loss_type: Annotated[list[DpoLoss], as_list] = key(["sigmoid"], "TRL's loss, or several to add.", min_length=1)
    loss_weights: Annotated[list[float] | None, shorthand(lambda weight: [weight], int, float)] = key(
        None, "A factor for each loss."
    )
    label_smoothing: float = key(0.0, "Share of pairs taken to be mislabelled.", ge=0, lt=0.5)
    overlong: Overlong = key("truncate", "What happens to a pair that passes `max_length`.")

    @property
    def overlong_rows(self) -> Overlong:
        return self.overlong

    @property
    def uses_reference(self) -> bool:
        return True

    @property
    def couples_rows(self) -> bool:
        return bool({"aot", "aot_unpaired", "sft"} & set(self.loss_type))

    @model_validator(mode="after")
    def _losses_consistent(self) -> Self:
        if self.loss_weights and len(self.loss_weights) != len(self.loss_type):
            raise problem(f"needs one number for each of the {len(self.loss_type)} in `loss_type`.", "loss_weights")
        smoothed = ["exo_pair", "robust", "aot", "aot_unpaired", "udpo"]
        used = any(loss in smoothed for loss in self.loss_type)
        self.refuse(["label_smoothing"], used, f"unless `loss_type` is one of {', '.join(smoothed)}")
        if "exo_pair" in self.loss_type and not self.label_smoothing:
            raise problem("exo_pair needs `label_smoothing` above 0, such as 0.001.", "loss_type")
        return self


@METHODS.register
class Kto(Stage):
    """Kahneman-Tversky optimisation, on rows with a good or bad `label`. The reference is the model named in `from`."""

    implementation = "fairl_steps.train.kto:KtoTrainer"
    metrics = ("loss", "rewards/chosen", "logps/chosen")
    learning_rates = (1e-6, 1e-5)
    method: Literal["kto"]
    beta: float = key(0.1, "How firmly the model is held to the reference.", gt=0)
    loss_type: Literal["kto", "apo_zero_unpaired"] = key("kto", "TRL's loss.")
    desirable_weight: float = key(1.0, "Factor of a good row's loss. Raise it when those are few.", gt=0)
    undesirable_weight: float = key(1.0, "Factor of a bad row's loss.", gt=0)
    overlong: Overlong = key("truncate", "What happens to a row that passes `max_length`.")

    @property
    def overlong_rows(self) -> Overlong:
        return self.overlong

    @property
    def uses_reference(self) -> bool:
        return True

    @property
    def couples_rows(self) -> bool:
        return self.loss_type == "kto"

    @model_validator(mode="after")
    def _has_rows_to_cross(self) -> Self:
        if self.couples_rows and 1 in (self.batch_size, self.micro_batch_size):
            raise problem("KTO estimates its KL from other rows' replies, so a batch needs at least 2 rows.")
        return self


@METHODS.register
class RewardModel(Stage):
    """A Bradley-Terry reward model. Pairs that pass `max_length` are dropped, since the score is read at the end."""

    makes = "reward"
    implementation = "fairl_steps.train.reward:RewardModelTrainer"
    metrics = ("accuracy", "loss", "margin")
    learning_rates = (1e-5, 1e-4)

    method: Literal["reward"]
    freeze_embeddings: bool = key(False, "Leave the input embeddings as they are.")
    pad_token: str | None = key(None, "The token that pads batches. Default: the tokenizer's, or else its EOS.")
    center_rewards_coefficient: float | None = key(None, "Weight of a term that keeps scores near 0.", gt=0)

    @property
    def chosen_pad_token(self) -> str | None:
        return self.pad_token

    @model_validator(mode="after")
    def _freezing_consistent(self) -> Self:
        self.refuse(["freeze_embeddings"], self.lora is None, "with `lora`, which freezes them already")
        return self


@METHODS.register
class Grpo(Rl):
    """Group relative policy optimisation."""

    implementation = "fairl_steps.train.grpo:GrpoTrainer"

    method: Literal["grpo"]
    loss_type: GrpoLoss = key("dapo", "TRL's loss. `dapo` averages over the step's tokens, `grpo` over completions.")
    scale_rewards: Literal["group", "batch", "none"] = key("group", "Whose spread the advantages are divided by.")
    baseline: Literal["mean", "leave_one_out"] = key(
        "mean", "What a reward is compared with: its group's mean, or as in RLOO the mean of the group's others."
    )
    normalize_each_reward: bool = key(False, "Standardise each reward within its group before they are added.")
    dynamic_sampling: bool = key(False, "Replace groups whose rewards are all equal with groups of other prompts.")
    max_refills: int = key(3, "Most further rounds of sampling for one rollout.", ge=1)

    @property
    def couples_rows(self) -> bool:
        return self.loss_type == "bnpo" or bool({"top_entropy_quantile", "entropy_coef"} & set(self.trainer))

    @model_validator(mode="after")
    def _grpo_consistent(self) -> Self:
        self.refuse(["max_refills"], self.dynamic_sampling, "without `dynamic_sampling`")
        of_the_sum = ["scale_rewards", "baseline", "reward_normalization", "reward_scale", "reward_bias", "reward_clip"]
        self.refuse(of_the_sum, not self.normalize_each_reward, "with `normalize_each_reward`")
        reason = f"with the {self.loss_type} loss"
        self.refuse(["epsilon"], self.loss_type not in ("cispo", "sapo", "vespo"), reason)
        self.refuse(["epsilon_high"], self.loss_type not in ("sapo", "vespo"), reason)
        if self.loss_type == "cispo" and (self.epsilon_high or 5) <= 1:
            raise problem("with cispo this is the ratio's cap itself, so it has to be above 1. Try 5.", "epsilon_high")
        return self


@METHODS.register
class Gspo(Grpo):
    """Group sequence policy optimisation: GRPO with one ratio per completion. The defaults are its paper's."""

    method: Literal["gspo"]  # type: ignore[assignment]
    loss_type: GrpoLoss = key("grpo", "TRL's loss. Any other weighs completions by their length.")
    epsilon: float = key(3e-4, "As for GRPO.", gt=0)
    epsilon_high: float | None = key(4e-4, "As for GRPO.", gt=0)
    minibatches: int = key(4, "As for GRPO.", ge=1)


@METHODS.register
class Ppo(Rl):
    """Proximal policy optimisation."""

    implementation = "fairl_steps.train.ppo:PpoTrainer"

    method: Literal["ppo"]
    group_size: int = key(1, "Completions per prompt.", ge=1)
    beta: float = key(0.05, "The KL penalty that is taken from each token's reward.", ge=0)
    critic: Annotated[str, Untracked] = key(
        "policy", "What the critic starts from: `policy`, a reward model's name, or `none` to do without."
    )
    critic_learning_rate: float | None = key(None, "Default: ten times `learning_rate`.", gt=0)
    gamma: float = key(1.0, "Discount.", gt=0, le=1)
    gae_lambda: float = key(0.95, "GAE's lambda.", ge=0, le=1)
    value_clip: float | None = key(0.2, "How far a value may move from the rollout's; `null` is any distance.", gt=0)
    value_weight: float = key(0.5, "Weight of the value loss.", gt=0)
    normalize_advantages: bool = key(True, "Standardise the advantages over each rollout's tokens.")
    normalize_values: bool = key(False, "Let the critic predict returns that are standardised by running statistics.")

    @property
    def critic_source(self) -> str | None:
        return self.critic

    def auxiliary_models(self) -> list[str]:
        return super().auxiliary_models() + ([] if self.critic in ("policy", "none") else [self.critic])

    @model_validator(mode="after")
    def _critic_consistent(self) -> Self:
        of_critic = ["critic_learning_rate", "gae_lambda", "value_clip", "value_weight", "normalize_values"]
        self.refuse(of_critic, self.critic != "none", "with `critic: none`")
        return self
