for alias, receipts in pipeline.aliases.items():

    rule:
        """Stands for all the jobs of a sweep or task, or for an equal job of another name."""
        name:
            alias
        input:
            receipts,
        localrule: True


# These two make the files that `result` gives to a workflow that uses fairl as a module.
if pipeline.pending_receipts:

    rule link_files:
        """Link a file of a finished result, as the input of another workflow's rule."""
        input:
            lambda wildcards: pipeline.pending_receipts[wildcards.artifact],
        output:
            f"{pipeline.module_inputs_dir}/files/{{artifact}}/{{path}}",
        wildcard_constraints:
            artifact="|".join(pipeline.pending_receipts),
            path="[^/]+",
        localrule: True
        params:
            target=lambda wildcards: pipeline.target(wildcards.path),
        shell:
            "ln -s {params.target:q} {output:q}"

    rule link_folders:
        """Link the folder of a finished result, as the input of another workflow's rule."""
        input:
            lambda wildcards: pipeline.pending_receipts[wildcards.artifact],
        output:
            directory(f"{pipeline.module_inputs_dir}/folders/{{artifact}}/{{path}}"),
        wildcard_constraints:
            artifact="|".join(pipeline.pending_receipts),
            path="[^/]+",
        localrule: True
        params:
            target=lambda wildcards: pipeline.target(wildcards.path),
        shell:
            "ln -s {params.target:q} {output:q}"
