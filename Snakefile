# Every rule comes from the config. docs/architecture.md explains how.

from fairl_steps.core.workflow.adapter import load_rules

plan = load_rules(workflow, config)


rule all:
    input:
        plan.wanted,
    localrule: True
    shell:
        # A rule with a command and no output always runs, so every run ends with its summary.
        "true"


include: "workflow/rules/jobs.smk"
include: "workflow/rules/aliases.smk"
include: "workflow/rules/results.smk"
