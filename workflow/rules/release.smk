for job in pipeline.jobs_of("release"):

    rule:
        """Make a model for shipping, or check it against its source."""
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
            "exec {params.python:q} -m fairl_steps.release {params.spec:q} --receipt {output:q} >> {params.log:q} 2>&1"
