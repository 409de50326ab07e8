for job in pipeline.outside_jobs():

    rule:
        """Run a step that another package has added to fairl."""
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
            "exec {params.python:q} -m {params.module} {params.spec:q} --receipt {output:q} >> {params.log:q} 2>&1"
