#include "ir/format/schema.h"

#include "ir/op.h"

#include <string.h>

/* Written with ' for ", and <name> for a reference to a definition. */
static const char opening[] =
    "{'$schema': 'https://json-schema.org/draft/2020-12/schema', 'title': 'tcc graph, version 1',\n"
    " 'type': 'object', 'anyOf': [{'required': ['outputs']}, {'required': ['include']}, {'required': ['functions']}], "
    "@,\n"
    " 'properties': {\n"
    "  'version': {'const': 1}, 'name': {'type': 'string', 'pattern': '^[A-Za-z_][A-Za-z0-9_]*$'},\n"
    "  'include': {'type': ['string', 'array'], 'items': {'type': 'string'}},\n"
    "  'dims': {'type': 'object', 'additionalProperties': {'anyOf': [<size>, {'type': 'object', @,\n"
    "   'required': ['buckets'], 'properties': {'buckets': {'type': 'array', 'items': {'type': 'integer'}}}}]}},\n"
    "  'mode': {'enum': ['global', 'manual']},\n"
    "  'floats': {'type': 'object', 'additionalProperties': <number>},\n"
    "  'mesh': {'type': 'array', 'maxItems': 8, 'items': {'type': 'object', 'required': ['name', 'size'], @,\n"
    "   'properties': {'name': <name>, 'size': <size>, 'balance': {'anyOf': [{'const': 'head_tail'},\n"
    "    {'type': 'object', 'required': ['input'], @, 'properties': {'input': <name>}}]}}}},\n"
    "  'pipeline': {'type': 'object', 'required': ['axis', 'microbatches'], @,\n"
    "   'properties': {'axis': <name>, 'microbatches': <size>, 'schedule': {'enum': ['1f1b', 'gpipe']}}},\n"
    "  'functions': {'type': 'object', 'additionalProperties': {'type': 'object', @, 'properties': {\n"
    "   'params': {'type': 'array', 'items': <name>}, 'expr': {'type': 'string'}, 'inputs': <objects>,\n"
    "   'nodes': <objects>, 'outputs': {'type': 'array'}, 'checks': <objects>}}},\n"
    "  'inputs': {'type': 'array', 'items': {'anyOf': [<repeat>, {'type': 'object', @,\n"
    "   'required': ['name', 'dtype', 'shape'],\n"
    "   'properties': {'name': <name>, 'dtype': <dtype>, 'shape': <sizes>, 'sharding': <sharding>, 'partial': <axes>,\n"
    "    'layout': <sizes>, 'auto_axes': <axes>, 'strides': <sizes>, 'microbatch_dim': <size>}}]}},\n"
    "  'outputs': {'type': 'array', 'minItems': 1, 'items': {'anyOf': [<name>, <repeat>, {'type': 'object', @,\n"
    "   'required': ['name'],\n"
    "   'properties': {'name': <name>, 'value': <name>, 'alias': <name>, 'shape': <sizes>, 'sharding': <sharding>,\n"
    "    'like': <name>, 'partial': <axes>, 'layout': <sizes>}}]}},\n"
    "  'checks': {'type': 'array', 'items': {'anyOf': [<repeat>, {'type': 'object', 'required': ['name', 'message'], "
    "@,\n"
    "   'properties': {'name': <name>, 'message': {'type': 'string', 'minLength': 1, 'maxLength': 1024}}}]}},\n"
    "  'nodes': {'type': 'array', 'items': {'anyOf': [<repeat>, {'required': ['name'], 'anyOf': [<formula>, "
    "<node>]}]}}},\n"
    " 'if': {'anyOf': [{'required': ['functions']}, {'required': ['include']}]},\n"
    " 'else': {'properties': {'nodes': {'items': {'properties': {'op': <op>}}}}},\n"
    " '$defs': {\n"
    "  'objects': {'type': 'array', 'items': {'type': 'object'}},\n"
    "  'repeat': {'type': 'object', 'required': ['repeat'], @, 'properties': {'repeat': <size>, 'index': <name>,\n"
    "   'carry': {'type': 'object'}, 'name': <name>, 'inputs': <objects>, 'nodes': <objects>, 'checks': <objects>,\n"
    "   'outputs': {'type': 'array'}, 'stage': <size>, 'recompute': true, 'phase': true}},\n"
    "  'formula': {'type': 'object', 'required': ['expr'], @, 'properties': {'name': <name>, 'expr': {'type': "
    "'string'},\n"
    "   'sharding': <sharding>, 'stage': <size>, 'recompute': true, 'phase': true}},\n"
    "  'name': {'type': 'string', 'minLength': 1, 'maxLength': 255}, 'size': {'type': ['integer', 'string']},\n"
    "  'sizes': {'type': 'array', 'items': <size>}, 'number': {'type': ['number', 'string', 'boolean']},\n"
    "  'axes': {'anyOf': [{'type': ['string', 'null']}, {'type': 'array', 'items': <name>}]},\n"
    "  'sharding': {'anyOf': [{'enum': ['auto', null]}, {'type': 'array', 'items': <axes>}]},\n"
    "  'dtype': {'enum': ['f32', 'bf16', 'f16', 'f8e4m3', 'f8e5m2', 'i32', 'i64', 'i8', 'u8', 'bool',\n"
    "   'float32', 'bfloat16', 'float16', 'float8_e4m3fn', 'float8_e5m2', 'int32', 'int64', 'int8', 'uint8']},\n"
    "  'node': {'type': 'object', 'required': ['op'], 'allOf': [\n";

static const char *attribute_schema(Attribute attribute) {
    switch (attribute) {
    case ATTR_DTYPE: return "<dtype>";
    case ATTR_VALUE: return "{'type': ['number', 'string', 'boolean', 'array']}";
    case ATTR_SHAPE:
    case ATTR_PERM: return "<sizes>";
    case ATTR_DIMS: return "{'anyOf': [<size>, <sizes>]}";
    case ATTR_KEEPDIM:
    case ATTR_DESCENDING:
    case ATTR_CAUSAL: return "{'type': 'boolean'}";
    case ATTR_MIN:
    case ATTR_MAX:
    case ATTR_EPS:
    case ATTR_SOFTCAP:
    case ATTR_SCALE: return "<number>";
    case ATTR_APPROXIMATE: return "{'enum': ['none', 'tanh']}";
    case ATTR_DISTRIBUTION: return "{'enum': ['uniform', 'normal', 'exponential', 'bits']}";
    case ATTR_REDUCE: return "{'enum': ['sum', 'mean', 'max', 'min']}";
    case ATTR_SPEC: return "{'type': 'string'}";
    case ATTR_KERNEL: return "{'type': 'object', 'required': ['symbol', 'operands', 'results']}";
    case ATTR_AXES: return "<axes>";
    case ATTR_GROUPS:
    case ATTR_PAIRS: return "{'type': 'array', 'items': <sizes>}";
    default: return "<size>";
    }
}

static void print_op(Text *draft, const OpInfo *info) {
    int least = (int)strspn(info->operands, "vibfqx"),
        most = info->class == CLASS_REDUCTION ? 1 : (int)strlen(info->operands);
    text_printf(draft, "   {'if': {'properties': {'op': {'const': '%s'}}}, 'then': {@, 'required': ['op'%s", info->name,
                least ? ", 'args'" : "");
    for (Attribute a = 0; a < FIRST_INTERNAL_ATTR; a++)
        if (info->needs >> a & 1) text_printf(draft, ", '%s'", attribute_names[a]);
    text_printf(draft,
                "],\n    'properties': {'name': true, 'op': true, 'sharding': true, 'recompute': true, 'phase': true, "
                "'stage': true, 'args': {'minItems': %d",
                least);
    if (!strchr(info->operands, '*')) text_printf(draft, ", 'maxItems': %d", most);
    text_add(draft, "}");
    for (Attribute a = 0; a < FIRST_INTERNAL_ATTR; a++)
        if ((info->needs | info->takes) >> a & 1)
            text_printf(draft, ", '%s': %s", attribute_names[a], attribute_schema(a));
    text_add(draft, "}}},\n");
}

void print_schema(Text *out) {
    Text draft = {.arena = out->arena}, names = draft;
    text_add(&draft, opening);
    FOR_EACH_OF (info, op_table, OP_COUNT) {
        if (strchr(info->name, '.')) continue;
        print_op(&draft, info);
        text_printf(&names, "%s'%s'", names.length ? ", " : "", info->name);
    }
    text_printf(
        &draft,
        "   {'properties': {'name': <name>, 'args': {'type': 'array', 'items': {'anyOf': [<number>, {'type': "
        "['object', 'array']}]}},\n"
        "    'sharding': <sharding>, 'op': {'type': 'string'},\n"
        "    'recompute': {'type': 'boolean'}, 'phase': {'enum': ['forward', 'backward']}, 'stage': <size>}}]},\n"
        "  'op': {'enum': [%s]}}}\n",
        names.data);
    for (const char *at = draft.data; *at; at++) {
        if (*at == '@')
            text_add(out, "\"patternProperties\": {\"^(doc$|x-|\\\\$)\": true}, \"additionalProperties\": false");
        else if (*at == '<')
            text_add(out, "{\"$ref\": \"#/$defs/");
        else if (*at == '>')
            text_add(out, "\"}");
        else
            text_append(out, *at == '\'' ? "\"" : at, 1);
    }
}
