"""Makes the descriptor files that `moco_nb.formats.protos.Schema` loads."""

from collections.abc import Collection, Iterable

from google.protobuf.descriptor import Descriptor, EnumDescriptor
from google.protobuf.descriptor_pb2 import DescriptorProto, FileDescriptorProto


def trimmed(roots: Iterable[Descriptor], without: Collection[str] = ()) -> bytes:
    """One file with these messages of one package and all that they use.

    `without` has the full names of fields to leave out, such as "onnx.ModelProto.training_info".
    """
    pending: list[Descriptor | EnumDescriptor] = list(roots)
    source = FileDescriptorProto.FromString(pending[0].file.serialized_pb)
    messages, enums = {}, {}

    def trim(proto: DescriptorProto, descriptor: Descriptor) -> None:
        for field in descriptor.fields:
            if field.full_name in without:
                proto.field.remove(next(f for f in proto.field if f.name == field.name))
            elif used := field.message_type or field.enum_type:
                pending.append(used)
        for nested in list(proto.nested_type):
            inner = descriptor.nested_types_by_name[nested.name]
            if inner in pending or not nested.options.map_entry:
                trim(nested, inner)
            else:
                proto.nested_type.remove(nested)

    while pending:
        used = pending.pop()
        while used.containing_type:
            used = used.containing_type
        file = FileDescriptorProto.FromString(used.file.serialized_pb)
        if isinstance(used, EnumDescriptor):
            enums[used.name] = next(e for e in file.enum_type if e.name == used.name)
        elif used.name not in messages:
            messages[used.name] = next(m for m in file.message_type if m.name == used.name)
            trim(messages[used.name], used)
    return FileDescriptorProto(
        name=f"{source.package}.proto",
        package=source.package,
        syntax=source.syntax or None,
        message_type=[messages[name] for name in sorted(messages)],
        enum_type=[enums[name] for name in sorted(enums)],
    ).SerializeToString(deterministic=True)
