from fairl_steps.core.workflow.adapter import load_rules, plain_errors

# The jobs that the config asks for. Each becomes one rule, under the name that the config gives it.
#
# A rule's inputs and output are receipts, and its result goes into the store, where Snakemake cannot delete it.
# Its command begins with `exec`, or the shell would die of SIGTERM and kill the job before it has saved.
pipeline = load_rules(workflow, config)


def result(path):
    """For a workflow that uses fairl as a module: `fairl.result("models/sft")` can be an input of its own rules."""
    with plain_errors():
        return pipeline.result(path)


def reported_files(wildcards):
    """The finished results, while `snakemake --report` runs."""
    return [report(file.path, category=file.category, labels=file.labels) for file in pipeline.reported_files()]
