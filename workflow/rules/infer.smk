for job in pipeline.jobs_of("infer"):

    rule:
        """Have a model answer a dataset's prompts."""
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
            "exec {params.python:q} -m fairl_steps.infer {params.spec:q} --receipt {output:q} >> {params.log:q} 2>&1"


for job in pipeline.jobs_of("score"):

    rule:
        """Give rewards to a model's responses, to choose training rows by."""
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
            "exec {params.python:q} -m fairl_steps.score {params.spec:q} --receipt {output:q} >> {params.log:q} 2>&1"
