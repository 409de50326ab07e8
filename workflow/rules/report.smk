for job in pipeline.jobs_of("report"):

    rule:
        """Compare the models, and write report.html."""
        name:
            job.name
        input:
            job.needs,
        output:
            job.receipt,
        retries: job.retries
        localrule: True
        params:
            **job.params,
        shell:
            "exec {params.python:q} -m fairl_steps.report {params.spec:q} --receipt {output:q} >> {params.log:q} 2>&1"


for job in pipeline.jobs_of("gate"):

    rule:
        """Fail the run if a gate does not hold."""
        name:
            job.name
        input:
            job.needs,
        output:
            job.receipt,
        retries: job.retries
        localrule: True
        params:
            **job.params,
        shell:
            "exec {params.python:q} -m fairl_steps.gate {params.spec:q} --receipt {output:q} >> {params.log:q} 2>&1"
