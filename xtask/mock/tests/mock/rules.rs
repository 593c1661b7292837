//! Every rule refuses a request that differs from a good one only in breaking it.

use agentkit_mock::{Dialect, Protocol, Request, check};
use serde_json::{Value, json};

/// A rule, and edits of the form `POINTER=JSON` separated by ` & `. No JSON removes the value.
type Case = (u8, &'static str);

fn edited(good: &str, edits: &str) -> Value {
    let mut body: Value = serde_json::from_str(good).unwrap();
    for edit in edits.split(" & ").filter(|edit| !edit.is_empty()) {
        let (pointer, value) = edit.split_once('=').unwrap();
        let (parent, key) = pointer.rsplit_once('/').unwrap();
        let value = (!value.is_empty()).then(|| serde_json::from_str(value).unwrap());
        match (body.pointer_mut(parent).unwrap(), value) {
            (Value::Array(items), Some(value)) => items.insert(key.parse().unwrap(), value),
            (Value::Array(items), None) => drop(items.remove(key.parse().unwrap())),
            (object, Some(value)) => object[key] = value,
            (object, None) => drop(object.as_object_mut().unwrap().remove(key).unwrap()),
        }
    }
    body
}

fn refuses(good: &str, judge: impl Fn(Value) -> Option<u8>, cases: &[Case]) {
    assert_eq!(judge(edited(good, "")), None);
    for (rule, edits) in cases {
        assert_eq!(judge(edited(good, edits)), Some(*rule), "{edits}");
    }
}

fn judge(protocol: Protocol, dialect: Dialect) -> impl Fn(Value) -> Option<u8> {
    move |body| check(&Request::new(protocol, body), dialect).err().map(|broken| broken.rule)
}

const CLAUDE: &str = r#"{"model": "claude-sonnet-4-6", "max_tokens": 4096,
    "tools": [{"name": "f", "strict": true,
        "input_schema": {"type": "object", "properties": {}, "additionalProperties": false}}],
    "messages": [
        {"role": "user", "content": [{"type": "text", "text": "Go"}]},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "f", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": ""}]}]}"#;

#[test]
#[rustfmt::skip]
fn claude_refuses() {
    refuses(CLAUDE, judge(Protocol::Claude, Dialect::OpenAi), &[
        (43, "/tools/0/defer_loading=true"),
        (43, r#"/tools/1={"name":"g","input_schema":{"type":"object"},"defer_loading":true,"cache_control":{}}"#),
        (43, r#"/messages/2/content/0/content=[{"type":"tool_reference","tool_name":"g"}]"#),
        (43, r#"/messages/2/content/0/content=[{"type":"tool_reference","tool_name":"f"},{"type":"text","text":"a"}]"#),
        (43, r#"/messages/3={"role":"system","content":[{"type":"tool_addition","tool":{"type":"tool_reference","name":"f"}}]}"#),
        (43, r#"/model="claude-opus-5" & /messages/3={"role":"system","content":[{"type":"tool_addition","tool":{"type":"tool_reference","name":"f"}}]}"#),
        (18, r#"/model="claude-opus-5" & /messages/0={"role":"system","content":"a"} & /messages/1="#),
        (45, r#"/messages/0/content/1={"type":"search_result","source":"a","title":"A","content":[]}"#),
        (45, r#"/messages/2/content/0/content=[{"type":"search_result","source":"a","title":"A","content":[{"type":"text","text":"a"}]},{"type":"text","text":"a"}]"#),
        (45, r#"/messages/0/content/1={"type":"document","citations":{"enabled":true}} & /messages/0/content/1={"type":"document"}"#),
        (45, r#"/messages/1/content/0={"type":"text","text":"a","citations":[{"search_result_index":0,"source":"a"}]}"#),
        (1, "/model="),
        (1, "/max_tokens="),
        (1, "/messages="),
        (1, "/max_tokens=128001"),
        (2, "/stop=[]"),
        (2, "/context_management={}"),
        (2, "/messages/1/content/0/status=1"),
        (2, r#"/messages/1/content/0={"type":"reasoning"}"#),
        (3, "/messages/2="),
        (3, r#"/messages/2/content/0={"type":"text","text":"First"}"#),
        (4, "/messages/1="),
        (4, r#"/messages/1/content/0={"type":"web_search_tool_result","tool_use_id":"s"}"#),
        (4, r#"/messages/0={"role":"assistant","content":[{"type":"server_tool_use","id":"s"}]}"#),
        (5, r#"/messages/1/content/0/id="a.1""#),
        (5, r#"/messages/1/content/0/input="{}""#),
        (5, r#"/messages/1/content/0={"type":"tool_use","id":"a","name":"f","input":{}}"#),
        (6, r#"/tools/0/name="a b""#),
        (6, r#"/tools/0={"name":"f","input_schema":{"type":"object"}}"#),
        (7, "/tools/0/input_schema/type="),
        (7, "/tools/0/input_schema/anyOf=[]"),
        (7, r#"/tools/0/strict= & /tools/0/input_schema/properties/$top={"type":"integer"}"#),
        (7, r#"/tools/0/strict= & /tools/0/input_schema/properties/n={"required":true}"#),
        (7, r#"/tools/0/strict= & /tools/0/input_schema/properties/n={"exclusiveMinimum":true}"#),
        (42, r#"/messages/1/content/1={"type":"fallback"}"#),
        (8, "/messages/2/content/0/is_error=true"),
        (8, r#"/messages/2/content/0/is_error=true & /messages/2/content/0/content=[{"type":"image"}]"#),
        (9, r#"/messages/0/content/0/text=" \n""#),
        (9, "/messages/0/content=[]"),
        (9, r#"/messages/2/content/0/content=[{"type":"text","text":""}]"#),
        (10, r#"/messages/3={"role":"assistant","content":"Well"}"#),
        (10, r#"/model="claude-haiku-4-5" & /messages/3={"role":"assistant","content":"Well "}"#),
        (11, r#"/thinking={"type":"enabled","budget_tokens":1024}"#),
        (11, r#"/messages/1/content/0={"type":"thinking","thinking":"Hm"}"#),
        (12, r#"/thinking={"type":"enabled","budget_tokens":1023}"#),
        (12, r#"/thinking={"type":"enabled","budget_tokens":4096}"#),
        (12, r#"/thinking={"type":"enabled","budget_tokens":1024} & /tool_choice={"type":"any"}"#),
        (12, r#"/model="claude-sonnet-5-6" & /thinking={"type":"disabled"}"#),
        (12, r#"/model="claude-sonnet-5-6" & /tool_choice={"type":"any"}"#),
        (12, r#"/model="claude-opus-5" & /thinking={"type":"disabled"} & /output_config={"effort":"max"}"#),
        (12, r#"/output_config={"effort":"xhigh"}"#),
        (13, "/temperature=1.5"),
        (13, "/temperature=1 & /top_p=1"),
        (13, r#"/temperature=0.5 & /model="claude-opus-4-7""#),
        (13, r#"/top_k=5 & /thinking={"type":"adaptive"}"#),
        (15, r#"/messages/1/content/0={"type":"redacted_thinking","data":"x","cache_control":{}}"#),
        (15, r#"/messages/2/content/0/content=[{"type":"text","text":"x","cache_control":{}}]"#),
        (15, r#"/tools/0/cache_control={} & /cache_control={"ttl":"1h"}"#),
        (15, r#"/messages/2/content/0/cache_control={"ttl":"1h"} & /cache_control={}"#),
        (15, r#"/system=[{"cache_control":{}},{"cache_control":{}},{"cache_control":{}},{"cache_control":{}}] & /cache_control={}"#),
        (16, "/tools/0/input_schema/additionalProperties="),
        (16, r#"/tools/0/input_schema/properties/n={"type":"integer","minimum":0}"#),
        (16, r#"/tools/0/input_schema/properties/n={"type":"integer","format":"uint32"}"#),
        (16, r##"/tools/0/input_schema/properties/n={"$ref":"#"}"##),
        (16, r#"/tools/0/input_schema/properties/n={"type":["string","null"],"enum":["a",null]}"#),
        (41, r#"/messages/1/content/0={"type":"server_tool_use","id":"s","name":"code_execution"}"#),
        (17, r#"/output_config={"format":{}} & /messages/0/content/0={"type":"document","citations":{"enabled":true}}"#),
        (18, r#"/messages/0/content/0={"type":"image","source":{"type":"base64","media_type":"image/bmp"}}"#),
        (18, r#"/messages/0={"role":"system","content":"Be brief"}"#),
    ]);
}

#[test]
#[rustfmt::skip]
fn claude_goes_by_the_version_header() {
    let judge = |body| {
        let mut request = Request::new(Protocol::Claude, body);
        request.headers = vec![("anthropic-version".into(), "2026-10-21".into())];
        check(&request, Dialect::OpenAi).err().map(|broken| broken.rule)
    };
    refuses(CLAUDE, judge, &[
        (13, "/temperature=1"),
        (14, "/messages/0/content/0/citations=[{}]"),
        (14, r#"/messages/1/content/0={"type":"document"}"#),
    ]);
    let mut request = Request::new(Protocol::Claude, edited(CLAUDE, ""));
    request.headers.clear();
    assert_eq!(check(&request, Dialect::OpenAi).unwrap_err().rule, 1);
}

const RESPONSES: &str = r#"{"model": "gpt-6.2-sol", "store": false,
    "tools": [{"type": "function", "name": "f", "strict": true,
        "parameters": {"type": "object", "properties": {"n": {"type": "integer"}},
            "required": ["n"], "additionalProperties": false}}],
    "input": [
        {"role": "user", "content": "Go"},
        {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "x"},
        {"type": "function_call", "id": "fc_1", "call_id": "a", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": ""}]}"#;

#[test]
#[rustfmt::skip]
fn responses_refuses() {
    refuses(RESPONSES, judge(Protocol::Responses, Dialect::OpenAi), &[
        (44, r#"/model="gpt-5.5" & /prompt_cache_options={"mode":"explicit"}"#),
        (44, r#"/prompt_cache_options={"mode":"off"}"#),
        (44, r#"/input/0/prompt_cache_breakpoint={"mode":"explicit"}"#),
        (44, r#"/input/0/content=[{"type":"input_text","text":"Go","prompt_cache_breakpoint":{}}]"#),
        (44, r#"/model="gpt-5.5" & /input/0/content=[{"type":"input_text","text":"Go","prompt_cache_breakpoint":{"mode":"explicit"}}]"#),
        (19, r#"/input/4={"type":"additional_tools","role":"user","tools":[{"type":"function","name":"g"}]}"#),
        (30, r#"/input/4={"type":"additional_tools","role":"developer","tools":[{"type":"function","name":"a b"}]}"#),
        (30, r#"/model="gpt-5.5" & /tool_choice={"type":"function","name":"g"} & /input/4={"type":"additional_tools","role":"developer","tools":[{"type":"function","name":"g"}]}"#),
        (19, "/stop=[]"),
        (19, r#"/input/1/status="completed""#),
        (19, r#"/input/4={"type":"web_search_call","status":"completed"}"#),
        (19, r#"/input/4={"type":"program","call_id":"p"}"#),
        (19, r#"/input/4={"type":"compaction","created_by":"x"}"#),
        (20, r#"/input/4={"type":"apply_patch_call","call_id":"p"}"#),
        (31, r#"/tools/0/strict=false & /tools/0/parameters/properties/n={"type":"array"}"#),
        (20, "/input/3="),
        (21, r#"/input/3/call_id="b""#),
        (22, "/input/3= & /input/2="),
        (22, r#"/input/2={"role":"user","content":"Well?"}"#),
        (24, "/input/1/encrypted_content="),
        (24, r#"/input/0={"type":"item_reference","id":"msg_1"}"#),
        (25, "/input/1/summary="),
        (26, r#"/input/4={"role":"assistant","content":[{"type":"input_text","text":"x"}]}"#),
        (27, r#"/input/2/id="toolu_1""#),
        (27, r#"/input/3/id="fc_1""#),
        (27, r#"/input/2/call_id="12345678901234567890123456789012345678901234567890123456789012345""#),
        (28, "/max_output_tokens=15"),
        (29, r#"/input/0/content=[{"type":"input_file","filename":"a.pdf","file_data":"JVBE"}]"#),
        (30, r#"/tools/0/name="a.b""#),
        (31, r#"/tools/0/parameters={"type":"string"} & /tools/0/strict=false"#),
        (31, "/tools/0/parameters/required=[]"),
        (31, "/tools/0/parameters/additionalProperties="),
        (31, r#"/tools/0/parameters/properties/n={"type":"array"}"#),
        (31, r#"/tools/0/parameters/properties/n={"oneOf":[]}"#),
        (31, r##"/tools/0/parameters/properties/n={"$ref":"#","description":"x"}"##),
        (32, "/temperature=1"),
        (32, r#"/temperature=3 & /model="gpt-4o""#),
        (33, r#"/reasoning={"effort":"none"}"#),
        (33, r#"/reasoning={"effort":"xhigh"} & /model="gpt-5.1""#),
        (33, r#"/include=["reasoning.encrypted_content"] & /model="gpt-4.1""#),
        (33, r#"/reasoning={"summary":"auto"} & /model="gpt-4o""#),
    ]);
}

#[test]
fn openai_limits_the_size_of_a_strict_schema() {
    fn object(fields: impl IntoIterator<Item = (String, Value)>) -> Value {
        let fields: serde_json::Map<_, _> = fields.into_iter().collect();
        let required: Vec<_> = fields.keys().collect();
        json!({"type": "object", "properties": fields, "required": required,
            "additionalProperties": false})
    }
    fn listing(count: usize, width: usize) -> Value {
        let values: Vec<_> = (0..count).map(|n| format!("{n:width$}")).collect();
        object([("p".into(), json!({"type": "string", "enum": values}))])
    }
    let text = || json!({"type": "string"});
    let limits: [(usize, &dyn Fn(usize) -> Value); 5] = [
        (1000, &|count| listing(count, 4)),
        (250, &|count| listing(count, 100)),
        (5000, &|count| object((0..count).map(|n| (n.to_string(), text())))),
        (120_000, &|length| object([("p".repeat(length), text())])),
        (10, &|levels| (0..levels).fold(text(), |inner, _| object([("p".into(), inner)]))),
    ];
    for (most, schema) in limits {
        let verdicts = [most, most + 1].map(|size| {
            let mut body = edited(RESPONSES, "");
            body["tools"][0]["parameters"] = schema(size);
            judge(Protocol::Responses, Dialect::OpenAi)(body)
        });
        assert_eq!(verdicts, [None, Some(31)], "{most}");
    }
}

const CHAT: &str = r#"{"model": "gpt-5.2", "stream": true,
    "tools": [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}],
    "messages": [
        {"role": "user", "content": "Go"},
        {"role": "assistant", "content": null, "tool_calls":
            [{"id": "abc123456", "type": "function", "function": {"name": "f", "arguments": "{}"}}]},
        {"role": "tool", "tool_call_id": "abc123456", "content": ""}]}"#;

#[test]
#[rustfmt::skip]
fn chat_refuses() {
    refuses(CHAT, judge(Protocol::Chat, Dialect::OpenAi), &[
        (30, r#"/tools/0/function/name="a.b""#),
        (31, "/tools/0/function/strict=true"),
        (32, r#"/temperature=1 & /reasoning_effort="low""#),
        (33, r#"/reasoning_effort="minimal""#),
        (33, r#"/tools= & /model="gpt-6.2-sol" & /reasoning_effort="max""#),
        (34, r#"/model="gpt-6.1-terra""#),
        (35, "/max_tokens=100"),
        (36, "/messages/2="),
        (36, "/messages/1="),
        (36, r#"/messages/2={"role":"user","content":"Well?"}"#),
        (36, r#"/messages/1/tool_calls/0/id="12345678901234567890123456789012345678901""#),
        (37, "/messages/2= & /messages/1/tool_calls="),
        (37, "/messages/1/tool_calls=[]"),
        (37, r#"/tools= & /tool_choice="none""#),
        (37, "/stream= & /stream_options={}"),
        (37, r#"/messages/2/content=[{"type":"image_url"}]"#),
    ]);
}

#[test]
#[rustfmt::skip]
fn dialects_refuse() {
    let good = edited(CHAT, r#"/messages/1/reasoning_content="""#).to_string();
    refuses(&good, judge(Protocol::Chat, Dialect::DeepSeek), &[
        (37, r#"/messages/0/content=[{"type":"image_url"}]"#),
        (38, "/messages/1/reasoning_content="),
        (38, r#"/tool_choice="required""#),
        (38, r#"/response_format={"type":"json_schema","json_schema":{"name":"a"}}"#),
    ]);
    let signed = r#"/messages/1/tool_calls/0/extra_content={"google":{"thought_signature":"x"}}"#;
    refuses(&edited(CHAT, signed).to_string(), judge(Protocol::Chat, Dialect::Gemini), &[
        (37, r#"/messages/0/content=[{"type":"file"}]"#),
        (39, "/messages/1/tool_calls/0/extra_content="),
    ]);
    refuses(CHAT, judge(Protocol::Chat, Dialect::Groq), &[
        (37, r#"/messages/0/content=[{"type":"file"}]"#),
    ]);
    refuses(CHAT, judge(Protocol::Chat, Dialect::Mistral), &[
        (19, "/stream_options={}"),
        (37, r#"/messages/0/content=[{"type":"file"}]"#),
        (19, r#"/messages/1/reasoning_content="""#),
        (40, r#"/messages/1/tool_calls/0/id="call_1" & /messages/2/tool_call_id="call_1""#),
        (40, r#"/messages/3={"role":"user","content":"Well?"}"#),
        (40, r#"/response_format={"type":"json_object"} & /tool_choice="any""#),
    ]);
}
