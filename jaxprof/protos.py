"""The parts of XLA's protobuf messages that jaxprof reads and writes.

No package that jaxprof needs ships them, and `jax.profiler.ProfileData` reaches neither a trace's
HLO nor its errors. Field numbers are those of xplane.proto, hlo.proto and xla_data.proto.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

__all__ = ["BufferAssignment", "DecodeError", "HloModule", "HloProto", "XLine", "XSpace"]

# A field is (number, type). "*" marks a repeated field, and "?" a member of the message's oneof.
_MESSAGES: dict[str, dict[str, tuple[int, str]]] = {
    "XSpace": {
        "planes": (1, "*XPlane"),
        "errors": (2, "*string"),
        "warnings": (3, "*string"),
        "hostnames": (4, "*string"),
    },
    "XPlane": {
        "id": (1, "int64"),
        "name": (2, "string"),
        "lines": (3, "*XLine"),
        "event_metadata": (4, "*XEventMetadataEntry"),
        "stat_metadata": (5, "*XStatMetadataEntry"),
        "stats": (6, "*XStat"),
    },
    "XLine": {
        "id": (1, "int64"),
        "name": (2, "string"),
        "timestamp_ns": (3, "int64"),
        "events": (4, "*XEvent"),
    },
    "XEvent": {
        "metadata_id": (1, "int64"),
        "offset_ps": (2, "?int64"),
        "duration_ps": (3, "int64"),
        "stats": (4, "*XStat"),
    },
    "XStat": {
        "metadata_id": (1, "int64"),
        "double_value": (2, "?double"),
        "uint64_value": (3, "?uint64"),
        "int64_value": (4, "?int64"),
        "str_value": (5, "?string"),
        "bytes_value": (6, "?bytes"),
        "ref_value": (7, "?uint64"),
    },
    "XEventMetadataEntry": {"key": (1, "int64"), "value": (2, "XEventMetadata")},
    "XEventMetadata": {
        "id": (1, "int64"),
        "name": (2, "string"),
        "display_name": (4, "string"),
        "stats": (5, "*XStat"),
    },
    "XStatMetadataEntry": {"key": (1, "int64"), "value": (2, "XStatMetadata")},
    "XStatMetadata": {"id": (1, "int64"), "name": (2, "string")},
    "HloProto": {"hlo_module": (1, "HloModule"), "buffer_assignment": (3, "BufferAssignment")},
    "BufferAssignment": {
        "buffers": (1, "*LogicalBuffer"),
        "allocations": (3, "*Allocation"),
    },
    "LogicalBuffer": {"id": (1, "int64"), "defined_at": (3, "Location")},
    "Location": {"shape_index": (3, "*int64"), "instruction_id": (4, "int64")},
    "Allocation": {
        "index": (1, "int64"),
        "size": (2, "int64"),
        "is_thread_local": (3, "bool"),
        "is_argument": (5, "bool"),
        "parameter_number": (6, "int64"),
        "is_result": (7, "bool"),
        "color": (8, "int64"),
        "assigned": (9, "*Assigned"),
        "is_constant": (12, "bool"),
    },
    "Assigned": {"buffer_id": (1, "int64"), "offset": (2, "int64"), "size": (3, "int64")},
    "Schedule": {"sequences": (1, "*SequenceEntry")},
    "SequenceEntry": {"key": (1, "int64"), "value": (2, "Sequence")},
    "Sequence": {"instruction_ids": (1, "*int64")},
    "HloModule": {
        "name": (1, "string"),
        "computations": (3, "*HloComputation"),
        "entry_computation_id": (6, "int64"),
        "schedule": (7, "Schedule"),
    },
    "HloComputation": {
        "instructions": (2, "*HloInstruction"),
        "id": (5, "int64"),
        "root_id": (6, "int64"),
    },
    "HloInstruction": {
        "name": (1, "string"),
        "opcode": (2, "string"),
        "shape": (3, "Shape"),
        "metadata": (7, "OpMetadata"),
        "parameter_number": (9, "int64"),
        "tuple_index": (13, "int64"),
        "window": (15, "Window"),
        "convolution_dimension_numbers": (16, "ConvolutionDimensions"),
        "custom_call_target": (28, "string"),
        "dot_dimension_numbers": (30, "DotDimensions"),
        "id": (35, "int64"),
        "operand_ids": (36, "*int64"),
        "called_computation_ids": (38, "*int64"),
        "sharding": (40, "OpSharding"),
        "backend_config": (43, "bytes"),
        "replica_groups": (49, "*ReplicaGroup"),
        "source_target_pairs": (52, "*SourceTarget"),
        "device_list": (87, "DeviceList"),
        "iota_groups": (92, "IotaGroups"),
        "mesh_groups": (93, "MeshGroups"),
    },
    "OpSharding": {"type": (1, "int64")},
    "ReplicaGroup": {"replica_ids": (1, "*int64")},
    "SourceTarget": {"source": (1, "int64"), "target": (2, "int64")},
    "DeviceList": {"replica_groups": (1, "*ReplicaGroup"), "iota_groups": (2, "IotaGroups")},
    "IotaGroups": {"size": (2, "int64"), "dimensions": (3, "*int64"), "order": (4, "*int64")},
    "MeshGroups": {"mesh": (1, "Mesh"), "axes": (2, "*AxisRef")},
    "Mesh": {"axes": (1, "*MeshAxis"), "device_ids": (2, "*int64"), "iota": (3, "IotaTransform")},
    "MeshAxis": {"name": (1, "string"), "size": (2, "int64")},
    "IotaTransform": {"dimensions": (1, "*int64"), "order": (2, "*int64")},
    "AxisRef": {"index": (1, "int64"), "part": (2, "SubAxis")},
    "SubAxis": {"pre_size": (1, "int64"), "size": (2, "int64")},
    "Shape": {
        "element_type": (2, "int64"),
        "dimensions": (3, "*int64"),
        "tuple_shapes": (4, "*Shape"),
        "layout": (5, "Layout"),
    },
    "Layout": {"memory_space": (8, "int64")},
    "OpMetadata": {"op_name": (2, "string"), "deduplicated_name": (12, "string")},
    "Window": {"dimensions": (1, "*WindowDimension")},
    "WindowDimension": {"size": (1, "int64")},
    "ConvolutionDimensions": {"kernel_output_feature_dimension": (4, "int64")},
    "DotDimensions": {"lhs_contracting_dimensions": (1, "*int64")},
}


def _build_pool() -> Any:
    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="jaxprof.proto", syntax="proto3")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for name, (number, declared) in fields.items():
            label = kinds.LABEL_REPEATED if declared[0] == "*" else kinds.LABEL_OPTIONAL
            field = message.field.add(name=name, number=number, label=label)
            if (kind := declared.lstrip("*?")) in _MESSAGES:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(kinds, f"TYPE_{kind.upper()}")
            if declared[0] == "?":
                field.oneof_index = 0
        if any(field.HasField("oneof_index") for field in message.field):
            message.oneof_decl.add(name="value")
    pool = descriptor_pool.DescriptorPool()  # A pool of its own cannot clash with TensorFlow's.
    pool.Add(file)
    return pool


_POOL = _build_pool()
XSpace, XLine, HloProto, HloModule, BufferAssignment = (
    message_factory.GetMessageClass(_POOL.FindMessageTypeByName(name))
    for name in ("XSpace", "XLine", "HloProto", "HloModule", "BufferAssignment")
)
