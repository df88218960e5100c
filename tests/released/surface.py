"""Describes the public interface as flat dictionaries, so that releases can be compared entry by entry."""

import asyncio
import importlib

import typer
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto
from prometheus_client.parser import text_string_to_metric_families

from cluster.config.settings import Settings
from cluster.control.client import ControlClient
from cluster.control.server import ControlPlane
from deploy.cli.main import app
from router.dispatch.cluster_backend import ClusterBackend

PUBLIC_PROTOS = ("admin", "inference")


def commands(command=None, path="baton"):
    """The kind, default and environment variable of each flag and positional argument."""
    command = command or typer.main.get_command(app)
    context = command.context_class(command)
    found = {}
    arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
    for parameter in command.params:
        facts = ["switch" if getattr(parameter, "is_flag", False) else "value"]
        facts += ["required"] * parameter.required
        facts += ["repeatable"] * (parameter.multiple or parameter.nargs == -1)
        facts += [f"${parameter.envvar}"] * bool(parameter.envvar)
        if (default := parameter.default) is not None:
            facts.append(f"default {default:g}" if type(default) in (int, float) else f"default {default}")
        if parameter in arguments:
            names = [f"argument {arguments.index(parameter) + 1}"]
        else:
            names = [*parameter.opts, *parameter.secondary_opts]
        found |= {f"{path} {name}": ", ".join(facts) for name in names}
    for name in command.list_commands(context) if hasattr(command, "list_commands") else ():
        found |= commands(command.get_command(context, name), f"{path} {name}")
    return found


def protos():
    """Each field's number and type, each enum value's number, and each method's messages."""
    found = {}
    for name in PUBLIC_PROTOS:
        serialized = importlib.import_module(f"protos.{name}_pb2").DESCRIPTOR.serialized_pb
        file = FileDescriptorProto.FromString(serialized)
        found |= _types(file.package, file.message_type, file.enum_type)
        for service in file.service:
            for method in service.method:
                request = "stream " * method.client_streaming + method.input_type
                response = "stream " * method.server_streaming + method.output_type
                found[f"/{file.package}.{service.name}/{method.name}"] = f"{request} -> {response}"
    return found


def _types(scope, messages, enums):
    found = {f"{scope}.{enum.name}.{value.name}": value.number for enum in enums for value in enum.value}
    for message in messages:
        name = f"{scope}.{message.name}"
        found |= {name: "message"} | _types(name, message.nested_type, message.enum_type)
        for field in message.field:
            kind = field.type_name or FieldDescriptorProto.Type.Name(field.type)
            repeated = "repeated " * (field.label == field.LABEL_REPEATED)
            oneof = (
                f" in {message.oneof_decl[field.oneof_index].name}" if field.HasField("oneof_index") else ""
            )
            found[f"{name}.{field.name}"] = f"{field.number}: {repeated}{kind}{oneof}"
    return found


async def metrics():
    """Each series of an idle cluster's /metrics, with its type. A histogram's buckets are one entry."""
    control_plane = ControlPlane()
    await control_plane.start("127.0.0.1")
    backend = ClusterBackend(ControlClient(lambda: asyncio.sleep(0, control_plane.address)), Settings())
    try:
        text = (await backend.metrics()).decode()
    finally:
        backend.close()
        await control_plane.stop()
    found = {}
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            labels = ",".join(f"{key}={value}" for key, value in sorted(sample.labels.items()) if key != "le")
            series = f"{sample.name}{{{labels}}}"
            found[series] = f"{found.get(series, family.type)} {sample.labels.get('le', '')}".strip()
    return found
