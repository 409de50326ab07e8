for job in pipeline.jobs_of("merge"):

    rule:
        """Merge a stage's adapters into a plain Transformers folder."""
        name:
            job.name
        input:
            job.needs,
        output:
            job.receipt,
        retries: job.retries
        localrule: job.local
        threads: job.threads
        resources:
            **job.resources,
        params:
            **job.params,
        shell:
            "exec {params.python:q} -m fairl_steps.merge {params.spec:q} --receipt {output:q} >> {params.log:q} 2>&1"


for job in pipeline.jobs_of("blend"):

    rule:
        """Average models that share a base."""
        name:
            job.name
        input:
            job.needs,
        output:
            job.receipt,
        retries: job.retries
        localrule: job.local
        threads: job.threads
        resources:
            **job.resources,
        params:
            **job.params,
        shell:
            "exec {params.python:q} -m fairl_steps.blend {params.spec:q} --receipt {output:q} >> {params.log:q} 2>&1"
