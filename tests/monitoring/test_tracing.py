import os
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import StatusCode
from peft import LoraConfig, get_peft_model

from axo_core import TracingCallback
from axo_core.monitoring.otel import configure_from_environment
from tests.monitoring.rig import At, make, rows, stock
from tests.paths import ROOT
from tests.tiny import tiny_model


@pytest.fixture
def traced():
    exporter, reader, provider = InMemorySpanExporter(), InMemoryMetricReader(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))

    def callback(*args, **kwargs):
        return TracingCallback(*args, tracer_provider=provider, meter_provider=MeterProvider([reader]), **kwargs)

    def spans(name=None):
        found = sorted(exporter.get_finished_spans(), key=lambda span: span.start_time)
        return [span for span in found if name in (None, span.name)]

    return SimpleNamespace(callback=callback, spans=spans, reader=reader, provider=provider)


@pytest.fixture
def receiver():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.posts.append((self.path, self.headers, self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.send_header("Content-Length", "0")
            self.end_headers()

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.posts, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def received_spans(receiver):
    bodies = [ExportTraceServiceRequest.FromString(body) for path, _, body in receiver.posts if path == "/v1/traces"]
    return [
        span for body in bodies for part in body.resource_spans for scope in part.scope_spans for span in scope.spans
    ]


def children(spans, parent):
    found = [span for span in spans if span.parent and span.parent.span_id == parent.context.span_id]
    assert all(parent.start_time <= span.start_time <= span.end_time <= parent.end_time for span in found)
    return found


def test_spans_nest_as_the_run_does(traced, tmp_path):
    options = {"lengths": [5, 5], "num_train_epochs": 2, "eval_strategy": "epoch", "save_strategy": "epoch"}
    with traced.provider.get_tracer("app").start_as_current_span("job"):
        stock(tmp_path, traced.callback(), logging_steps=2, **options).train()
    spans = traced.spans()
    (run,) = children(spans, traced.spans("job")[0])
    epochs = children(spans, run)
    assert [(span.name, span.attributes["epoch"]) for span in epochs] == [("epoch", 0), ("epoch", 1)]
    assert [(span.name, span.attributes["step"]) for span in children(spans, epochs[0])] == [
        ("step", 1),
        ("step", 2),
        ("evaluation", 2),
        ("save", 2),
    ]
    assert (run.attributes["status"], run.status.is_ok) == ("completed", True)


def test_the_run_span_carries_the_parameters(traced, tmp_path):
    model = get_peft_model(tiny_model(), LoraConfig(r=4))
    callback = traced.callback("proj", 'a "[b]" name', {"team": "nlp", "api_key": "s3cr3tvalue"})
    make(tmp_path, [5], model=model, callbacks=[callback], tracing=True, hub_token="t0k3nvalue").train()
    (run,) = traced.spans("run")
    expected = {"learning_rate": 0.01, "model/hidden_size": 32, "peft/r": 4, "tags/team": "nlp"}
    assert (expected | {"project": "proj", "run_name": 'a "[b]" name'}).items() <= run.attributes.items()
    in_events = {key: value for event in run.events for key, value in event.attributes.items()}
    assert (expected | {"adam_beta1": 0.9, "model/attention_bias": False}).items() <= in_events.items()
    assert len(in_events) > 128
    assert run.dropped_attributes == sum(event.dropped_attributes for event in run.events) == 0
    assert not any(secret in span.to_json() for span in traced.spans() for secret in ("s3cr3t", "t0k3n"))


def test_logs_are_recorded_with_their_step_even_where_steps_are_sampled(traced, tmp_path):
    trainer = make(tmp_path, [5] * 7, callbacks=[traced.callback(tags=["a", "b"], step_every=3)], eval_strategy="epoch")
    trainer.train()
    trainer.predict(rows([4]))
    trainer.log({"my_eval_score": 1, "eval_train_gap": 2, "note": "text"})
    assert [span.attributes["step"] for span in traced.spans("step")] == [3, 6]
    assert traced.spans("run")[0].attributes["tags"] == ("a", "b")
    logs = [dict(span.attributes) for span in traced.spans() if span.name != "run"]
    assert [span.attributes["step"] for span in traced.spans("log") if "loss" in span.attributes] == [1, 2, 4, 5, 7]
    assert [(entry["step"], entry["num_consume_token"]) for entry in logs if "loss" in entry] == [
        (step, 5 * step) for step in range(1, 8)
    ]
    assert {"eval/loss", "train/loss", "test/loss"} <= {key for entry in logs for key in entry}
    assert logs[-1] == {"my_eval_score": 1, "eval/train_gap": 2, "epoch": 1, "step": 7}
    gauges = traced.reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
    values = {gauge.name: gauge.data.data_points[0].value for gauge in gauges}
    assert (values["num_consume_token"], values["step"]) == (35, 7)
    assert {"memory_gib", "train/speed_s/it", "eval/loss"} <= values.keys()


@pytest.mark.parametrize(
    ("event", "error", "closed"),
    [
        ("on_optimizer_step", RuntimeError("401 for t0k3nvalue"), ["epoch", "run", "step"]),
        ("on_evaluate", KeyboardInterrupt(), ["epoch", "evaluation", "run"]),
    ],
)
def test_an_error_closes_the_open_spans(event, error, closed, traced, tmp_path):
    options = {"eval_strategy": "steps", "eval_steps": 2, "hub_token": "t0k3nvalue"}
    trainer = make(tmp_path, callbacks=[At(2, error, event), traced.callback()], **options)
    with pytest.raises(type(error)):
        trainer.train()
    failed = [span for span in traced.spans() if span.status.status_code is StatusCode.ERROR]
    assert sorted(span.name for span in failed) == closed
    assert {span.events[-1].attributes["exception.type"] for span in failed} == {type(error).__name__}
    assert not any("t0k3n" in span.to_json() for span in failed)
    trainer.train()
    first, second = traced.spans("run")
    assert (second.parent, second.status.is_ok) == (None, True)
    assert first.attributes["run_id"] != second.attributes["run_id"]


def test_evaluate_alone_is_a_trace_of_its_own(traced, tmp_path):
    trainer = make(tmp_path, callbacks=[At(0, OSError(), "on_prediction_step")])
    trainer.callback_handler.callbacks.insert(0, traced.callback())
    with pytest.raises(OSError):
        trainer.evaluate()
    loss = trainer.evaluate()["eval_loss"]
    failed, passed = traced.spans("evaluation")
    assert (failed.status.is_ok, passed.status.is_ok, passed.parent) == (False, True, None)
    assert passed.attributes["eval/loss"] == loss


def test_spans_arrive_through_the_otlp_exporter(receiver, tmp_path):
    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(f"{receiver.url}/v1/traces")))
    callback = TracingCallback(run_name="odd \x1b\udc80", tracer_provider=provider)
    make(tmp_path, callbacks=[callback], eval_strategy="epoch", save_strategy="epoch").train()
    provider.shutdown()
    names = sorted(span.name for span in received_spans(receiver))
    assert names == ["epoch", "evaluation", "log", "run", "save", *["step"] * 4]


PROGRAM = """
from opentelemetry import metrics, trace
from axo_core.monitoring import otel
otel.EXIT_SECONDS = {patience}
otel.configure_from_environment()
otel.configure_from_environment()
metrics.get_meter("m").create_gauge("loss").set(1.5)
for _ in range({spans}):
    trace.get_tracer("t").start_span("step").end()
"""


def run_configured(url, spans, patience, **variables):
    env = {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")}
    env |= {"OTEL_EXPORTER_OTLP_ENDPOINT": url, "NO_PROXY": "127.0.0.1", **variables}
    command = [sys.executable, "-c", PROGRAM.format(spans=spans, patience=patience)]
    return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, check=True).stderr


def test_the_standard_variables_set_up_both_exports(receiver):
    assert run_configured(receiver.url, 3, 30, OTEL_SERVICE_NAME="mine", OTEL_EXPORTER_OTLP_HEADERS="x-team=nlp") == ""
    assert len(received_spans(receiver)) == 3
    ((headers, body),) = [post[1:] for post in receiver.posts if post[0] == "/v1/metrics"]
    (sent,) = ExportMetricsServiceRequest.FromString(body).resource_metrics
    assert sent.scope_metrics[0].metrics[0].gauge.data_points[0].as_double == 1.5
    assert {entry.key: entry.value.string_value for entry in sent.resource.attributes}["service.name"] == "mine"
    assert headers["x-team"] == "nlp"


@pytest.mark.parametrize(("listens", "spans"), [(False, 5000), (True, 3)], ids=["refuses", "never answers"])
def test_a_dead_collector_costs_one_warning(listens, spans):
    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        if listens:
            dead.listen()
        # An exit that waited for this export would run into the program's time limit.
        errors = run_configured(
            f"http://127.0.0.1:{dead.getsockname()[1]}", spans, 0.3, OTEL_EXPORTER_OTLP_TIMEOUT="600"
        )
    (line,) = errors.splitlines()
    assert line.startswith("The OpenTelemetry collector")


@pytest.mark.parametrize("variable", ["OTEL_TRACES_EXPORTER", "OTEL_EXPORTER_OTLP_PROTOCOL"])
def test_a_variable_that_cannot_be_honoured_is_named(variable, monkeypatch, receiver):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.url)
    monkeypatch.setenv(variable, "pigeon")
    with pytest.raises(ValueError, match=f"{variable}.*pigeon"):
        configure_from_environment()
