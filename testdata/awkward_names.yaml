doc: "Names that would break out of a comment, a string or an identifier. */ #error"
mesh: [{name: "t\"p */", size: 2}]
inputs:
  - {name: "*/ #error /*", dtype: f32, shape: [4, 8], sharding: ["t\"p */", null]}
  - {name: "ends in \\", dtype: f32, shape: [8, 8], sharding: ["t\"p */", null]}
  - {name: int, dtype: f32, shape: [8]}
  - {name: threadIdx, dtype: f32, shape: [8]}
  - {name: a.b, dtype: f32, shape: [8]}
  - {name: a_b, dtype: f32, shape: [8]}
  - {name: "NULL", dtype: f32, shape: [8]}
  - {name: expf, dtype: f32, shape: [8]}
  - {name: "%s%n??/\"$(x) `y`", dtype: f32, shape: [8]}
  - {name: i, dtype: f32, shape: [8]}
  - {name: place, dtype: f32, shape: [8]}
nodes:
  - {name: "0<a&b>", op: linear, args: ["*/ #error /*", "ends in \\"]}
  - {name: class, op: add, args: ["0<a&b>", int]}
  - {name: __global__, op: mul, args: [class, threadIdx]}
  - {name: "\u202e\u00e9\U0001F642", op: sub, args: [__global__, a.b]}
  - {name: tcc_load, op: add, args: ["\u202e\u00e9\U0001F642", a_b]}
  - {name: fabsf, op: add, args: [tcc_load, "NULL"]}
  - {name: tanhf, op: abs, args: [fabsf]}
  - {name: main, op: tanh, args: [tanhf]}
  - {name: stdin, op: add, args: [main, expf]}
  - {name: float4, op: exp, args: [stdin]}
  - {name: "?", op: add, args: [float4, "%s%n??/\"$(x) `y`"]}
  - {name: row, op: add, args: ["?", i]}
  - {name: "true", op: add, args: [row, place]}
  - {name: errno, op: softmax, args: ["true"]}
outputs: [errno, "true", {name: int}, {name: "a b", value: class}]
