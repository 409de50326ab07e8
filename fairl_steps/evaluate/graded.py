"""Tasks in which the model writes an answer, and a reward's grader marks it."""

from statistics import fmean

from fairl_steps.core.settings.tasks import Generative
from fairl_steps.evaluate.repeats import Questions, question_of
from fairl_steps.evaluate.statistics import Scored, accuracy
from fairl_steps.infer.jobs import TaskSpec
from fairl_steps.infer.responding import respond
from fairl_steps.lib.data.replies import ParsedReply
from fairl_steps.lib.data.stored import INDEX, input_columns
from fairl_steps.lib.rewards.graders import grader_for, reference_answer


def evaluate(spec: TaskSpec, settings: Generative) -> Scored:
    grader = grader_for(settings)
    assert grader
    samples, scores, asked = [], [], []
    for row, responses in respond(spec, settings):
        answer = reference_answer(row)
        asked.append(question_of(row))
        marks = [grader.grade(ParsedReply.from_line(response).answer, answer) for response in responses]
        scores.append(fmean(correct for _, correct in marks))
        for response, (prediction, correct) in zip(responses, marks, strict=True):
            marked = {"index": row[INDEX], "answer": answer, "prediction": prediction, "correct": correct}
            samples.append(input_columns(row) | response | marked)
    # A response with no answer to be found counts as wrong, or silence would raise the score.
    counts = {
        "unparsed": sum(sample["prediction"] is None for sample in samples),
        "cut_off": sum(sample["finish_reason"] == "length" for sample in samples),
    }
    questions = Questions(asked)
    questions.mark(samples, settings.samples)
    scores = questions.means(scores)
    finished = [sample["correct"] for sample in samples if sample["finish_reason"] != "length"]
    apart = {"accuracy_of_finished": fmean(finished)} if finished and counts["cut_off"] else {}
    return Scored(accuracy(scores) | counts | apart | questions.summary, samples, scores)
