# prepare -> train -> merge -> infer -> evaluate -> release -> report. docs/architecture.md explains how a config becomes rules.


include: "workflow/rules/common.smk"


rule all:
    """Run the whole pipeline, and print its scores."""
    input:
        pipeline.last_receipts,
        reported_files,
    localrule: True
    shell:
        # A rule with a command and no output always runs, so every run ends with its summary.
        "true"


include: "workflow/rules/prepare.smk"
include: "workflow/rules/train.smk"
include: "workflow/rules/merge.smk"
include: "workflow/rules/infer.smk"
include: "workflow/rules/evaluate.smk"
include: "workflow/rules/release.smk"
include: "workflow/rules/plugins.smk"
include: "workflow/rules/report.smk"
include: "workflow/rules/doctor.smk"
include: "workflow/rules/targets.smk"
