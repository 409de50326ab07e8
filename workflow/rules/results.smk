from fairl_steps.core.workflow.adapter import plain_errors

is_module = not workflow.modifier.is_main_snakefile()


# For a workflow that uses fairl as a module: `fairl.result("models/sft")` can be an input of its own rules.
def result(path):
    with plain_errors():
        return plan.result(path)


for kind, flag in {"files": str, "folders": directory}.items() if plan.awaited and is_module else ():

    rule:
        name:
            f"link_{kind}"
        input:
            lambda wildcards: plan.awaited[wildcards.artifact],
        output:
            flag(f"{plan.shelf}/{kind}/{{artifact}}/{{path}}"),
        wildcard_constraints:
            artifact="|".join(plan.awaited),
            path="[^/]+",
        localrule: True
        params:
            target=lambda wildcards: plan.target(wildcards.path),
        shell:
            "ln -s {params.target:q} {output:q}"
