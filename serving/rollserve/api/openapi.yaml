openapi: 3.1.0
info:
  title: rollserve
  description: Generation in the forms of DJL Serving, OpenAI, Anthropic, Text Generation Inference and SageMaker, and DJL's management API.
security: [{}, {bearer: []}]

x-shared:
  - &model {name: model, in: path, required: true, schema: {type: string}}
  - &version {name: version, in: path, required: true, schema: {type: string}}
  - &adapter {name: adapter, in: path, required: true, schema: {type: string}}
  - &endpoint {name: endpoint, in: path, required: true, schema: {type: string}}
  - &error {description: What went wrong, content: {application/json: {schema: {$ref: "#/components/schemas/Error"}}}}
  - &object {application/json: {schema: {type: object}}}
  - &plain {"200": {description: OK, content: *object}, default: *error}
  - &changed
    "200":
      description: Done, and saved if there is a `state_dir`
      content:
        application/json:
          schema:
            type: object
            properties:
              status: {type: string}
              warning: {type: string, description: "What will not survive a restart, and why"}
    "507": {<<: *error, description: "There is not enough memory, or the change is in force and could not be saved"}
    default: *error
  - &invocation
    tags: [inference]
    summary: Generate, or call the model's handler
    description: The body's keys choose its schema. A model with a handler of its own takes any body.
    parameters:
      - {name: model_name, in: query, schema: {type: string}}
      - {name: adapter, in: query, schema: {type: string}, description: A LoRA adapter}
      - {name: x-synchronous, in: header, schema: {type: boolean}, description: False defers the result.}
      - {name: x-starting-token, in: header, schema: {type: string}, description: Polls a deferred result.}
      - {name: x-amzn-sagemaker-session-id, in: header, schema: {type: string}, description: A stateful session.}
    requestBody: &any_request
      content:
        application/json:
          schema:
            anyOf:
              - $ref: "#/components/schemas/Request"
              - $ref: "#/components/schemas/ChatRequest"
              - $ref: "#/components/schemas/CompletionRequest"
              - {type: object, required: [requestType], properties: {requestType: {enum: [NEW_SESSION, CLOSE]}}}
        application/jsonlines: {schema: {type: string, description: "A request on each line; the reply has a result for each."}}
        "*/*": {}
    responses: &generated
      "200":
        description: One document, or a record for each token
        content:
          application/json: {schema: {anyOf: [{$ref: "#/components/schemas/Result"}, {type: array}, {type: object}]}}
          application/jsonlines: {schema: {$ref: "#/components/schemas/Record"}}
          text/event-stream: {schema: {$ref: "#/components/schemas/Record"}}
      default: *error
  - &tgi
    tags: [tgi]
    requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/Request"}}}}
    responses: *generated
  - &openai_replies
    "200": {description: OpenAI's reply or stream, content: {application/json: {schema: {type: object}}, text/event-stream: {}}}
    default: *error
  - &health
    get:
      tags: [monitoring]
      summary: Whether the startup models can serve
      security: []
      responses: {"200": {description: They can, content: *object}, "503": {description: "Not yet, or no longer"}, "500": {description: One has failed}}
  - &metrics
    get: {tags: [monitoring], summary: Prometheus metrics, responses: {"200": {description: OK, content: {text/plain: {}}}}}
  - &managed
    get: {tags: [management], summary: Describe the model and its workers, responses: {"200": {description: An entry for each version, content: {application/json: {schema: {type: array}}}}, default: *error}}
    put:
      tags: [management]
      summary: Scale
      parameters:
        - {name: min_worker, in: query, schema: {type: integer, minimum: 0}}
        - {name: max_worker, in: query, schema: {type: integer, minimum: 1}}
        - {name: device, in: query, schema: {type: string}}
        - {name: synchronous, in: query, schema: {type: boolean, default: true}}
      responses: *changed
    delete: {tags: [management], summary: Drain and unload, responses: *changed}

paths:
  /invocations: {post: *invocation}
  /predictions/{model}: {parameters: [*model], post: *invocation}
  /predictions/{model}/{version}: {parameters: [*model, *version], post: *invocation}
  /models/{model}/invoke: {parameters: [*model], post: *invocation}
  /v1/chat/completions:
    post:
      tags: [openai]
      summary: Answer a conversation
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/ChatRequest"}}}}
      responses: *openai_replies
  /v1/completions:
    post:
      tags: [openai]
      summary: Continue a text
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/CompletionRequest"}}}}
      responses: *openai_replies
  /v1/responses:
    post:
      tags: [openai]
      summary: Create a response
      requestBody: &response_request {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/ResponseRequest"}}}}
      responses: *openai_replies
  /v1/responses/input_tokens:
    post: {tags: [openai], summary: Count the tokens of a response's prompt, requestBody: *response_request, responses: *plain}
  /v1/responses/{id}:
    parameters: [{name: id, in: path, required: true, schema: {type: string}}]
    get: {tags: [openai], summary: Show a response that this key has stored, responses: *plain}
    delete: {tags: [openai], summary: Forget a stored response, responses: *plain}
  /v1/messages:
    post:
      tags: [anthropic]
      summary: Create a message
      security: &anthropic_keys [{}, {bearer: []}, {x-api-key: []}]
      requestBody: &message_request {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/MessageRequest"}}}}
      responses:
        "200": {description: Anthropic's reply or stream, content: {application/json: {schema: {type: object}}, text/event-stream: {}}}
        default: *error
  /v1/messages/count_tokens:
    post: {tags: [anthropic], summary: Count the tokens of a message's prompt, security: *anthropic_keys, requestBody: *message_request, responses: *plain}
  /v1/embeddings:
    post:
      tags: [openai]
      summary: Embed texts
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/EmbeddingRequest"}}}}
      responses: *plain
  /v1/audio/transcriptions:
    post: &transcription
      tags: [openai]
      summary: Transcribe speech
      requestBody: {required: true, content: {multipart/form-data: {schema: {$ref: "#/components/schemas/TranscriptionRequest"}}}}
      responses:
        "200":
          description: The transcript, in the format that was asked for
          content: {<<: *object, text/plain: &transcript {schema: {type: string}}, text/vtt: *transcript, text/event-stream: *transcript}
        default: *error
  /v1/audio/translations: {post: {<<: *transcription, summary: Translate speech into English text}}
  /v1/models: {get: {tags: [openai], summary: "List the models, with their source, kind, task, context and versions", responses: *plain}}
  /v1/models/{name}:
    parameters: [{name: name, in: path, required: true, schema: {type: string}}]
    get: {tags: [openai], summary: Show a model, responses: *plain}
  /: {post: {<<: *tgi, summary: "Generate; `stream` in the body decides"}}
  /generate: {post: {<<: *tgi, summary: Generate one document}}
  /generate_stream: {post: {<<: *tgi, summary: Generate a stream of events}}
  /tokenize:
    post:
      tags: [retrieval]
      summary: "A text's tokens: in vLLM's form for `prompt` or `messages`, and as TGI's list for `inputs`"
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/TokenizeRequest"}}}}
      responses: &object_or_list {"200": {description: OK, content: {application/json: {schema: {type: [object, array]}}}}, default: *error}
  /detokenize:
    post:
      tags: [retrieval]
      summary: The text of token ids
      requestBody:
        required: true
        content:
          application/json:
            schema: {type: object, required: [tokens], properties: {model: {type: string}, tokens: {type: array, items: {type: integer}}}}
      responses: *plain
  /rerank:
    post: &rerank
      tags: [retrieval]
      summary: "Rank documents for a query: in Cohere's and Jina's form for `documents`, and as TEI's list for `texts`"
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/RerankRequest"}}}}
      responses: *object_or_list
  /v1/rerank: {post: *rerank}
  /v2/rerank: {post: *rerank}
  /v1/score:
    post:
      tags: [retrieval]
      summary: Score pairs of texts
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/ScoreRequest"}}}}
      responses: *plain
  /info: {get: {tags: [tgi], summary: The model and its limits, responses: *plain}}
  /execution-parameters: {get: {tags: [sagemaker], summary: How to send a batch transform, responses: *plain}}
  /endpoints/{endpoint}/invocations:
    parameters: [*endpoint]
    post: {tags: [sagemaker], summary: "InvokeEndpoint, with sagemaker_runtime=true", requestBody: *any_request, responses: *generated}
  /endpoints/{endpoint}/invocations-response-stream:
    parameters: [*endpoint]
    post:
      tags: [sagemaker]
      summary: InvokeEndpointWithResponseStream, with sagemaker_runtime=true
      requestBody: *any_request
      responses: {"200": {description: PayloadPart events, content: {application/vnd.amazon.eventstream: {}}}, default: *error}
  /ping: *health
  /health: *health
  /metrics: *metrics
  /server/metrics: *metrics
  /openapi.json: {get: {tags: [monitoring], summary: This document, responses: *plain}}
  /models:
    get:
      tags: [management]
      summary: List the models
      parameters:
        - {name: limit, in: query, schema: {type: integer, minimum: 1, default: 100}}
        - {name: next_page_token, in: query, schema: {type: string}}
      responses: *plain
    post:
      tags: [management]
      summary: Load a model
      description: The same fields may come in the query.
      requestBody: {content: {application/json: {schema: {$ref: "#/components/schemas/Registration"}}}}
      responses: *changed
  /models/{model}: {<<: *managed, parameters: [*model]}
  /models/{model}/{version}: {<<: *managed, parameters: [*model, *version]}
  /adapters: &adapters
    get:
      tags: [management]
      summary: List a model's LoRA adapters
      description: "`notRestored` gives each saved adapter that could not be restored, with its cause."
      parameters:
        - {name: limit, in: query, schema: {type: integer, minimum: 1, default: 100}}
        - {name: next_page_token, in: query, schema: {type: string}}
      responses: *plain
    post:
      tags: [management]
      summary: Register a LoRA adapter
      parameters:
        - {name: name, in: query, schema: {type: string}}
        - {name: src, in: query, schema: {type: string}, description: Its directory on the server's machine}
        - &preload {name: preload, in: query, schema: {type: boolean}}
        - &pin {name: pin, in: query, schema: {type: boolean}}
      responses: *changed
  /adapters/{adapter}: &one_adapter
    parameters: [*adapter]
    get: {tags: [management], summary: Describe an adapter, responses: *plain}
    delete: {tags: [management], summary: Unregister an adapter, responses: *changed}
  /adapters/{adapter}/update: &adapter_update
    parameters: [*adapter]
    post: {tags: [management], summary: Update an adapter, parameters: [*preload, *pin], responses: *changed}
  /models/{model}/adapters: {<<: *adapters, parameters: [*model]}
  /models/{model}/adapters/{adapter}: {<<: *one_adapter, parameters: [*model, *adapter]}
  /models/{model}/adapters/{adapter}/update: {<<: *adapter_update, parameters: [*model, *adapter]}
  /server/logging:
    post:
      tags: [management]
      summary: Set the log level
      parameters: [{name: level, in: query, schema: {type: string, default: info}}]
      responses: *plain

components:
  securitySchemes:
    bearer: {type: http, scheme: bearer, description: "`api_key` or `management_api_key`. For inference also a named key, which gets 429 with Retry-After over its limits."}
    x-api-key: {type: apiKey, in: header, name: x-api-key, description: "The same keys, on Anthropic's routes"}
  schemas:
    TranscriptionRequest:
      type: object
      required: [file]
      properties:
        file: {type: string, format: binary}
        model: {type: string}
        language: {type: string}
        prompt: {type: string}
        response_format: {enum: [json, text, verbose_json, srt, vtt]}
        temperature: {type: number, minimum: 0, maximum: 2}
        seed: {type: integer}
        stream: {type: boolean}
        "timestamp_granularities[]": {type: array, items: {enum: [segment]}}
    RerankRequest:
      type: object
      required: [query]
      properties:
        model: {type: string}
        query: {type: string}
        documents: {type: array, items: {type: [string, object]}, minItems: 1, maxItems: 2048}
        texts: {type: array, items: {type: string}, minItems: 1, maxItems: 2048}
        top_n: {type: integer, minimum: 0}
        return_documents: {type: boolean}
        return_text: {type: boolean}
        rank_fields: {type: array, items: {type: string}}
        raw_scores: {type: boolean}
        max_tokens_per_doc: {type: integer, minimum: 0}
        truncate: {type: boolean, default: true}
        truncation_direction: {type: string, description: left or right}
        truncate_prompt_tokens: {type: integer}
    ScoreRequest:
      type: object
      properties:
        model: {type: string}
        text_1: &texts {type: [string, array], items: {type: string}, maxItems: 2048}
        text_2: *texts
        queries: *texts
        documents: *texts
        use_activation: {type: boolean}
        truncate_prompt_tokens: {type: integer}
    TokenizeRequest:
      type: object
      properties:
        model: {type: string}
        prompt: {type: string}
        inputs: {type: string}
        messages: {type: array, items: {type: object}}
        add_special_tokens: {type: boolean}
        return_token_strs: {type: boolean}
    Sampling:
      type: object
      properties:
        temperature: {type: number, minimum: 0, description: 0 is greedy}
        top_k: {type: integer, minimum: -1}
        top_p: {type: number, minimum: 0, maximum: 1}
        min_p: {type: number, minimum: 0, maximum: 1}
        typical_p: {type: number, minimum: 0, maximum: 1}
        repetition_penalty: {type: number, exclusiveMinimum: 0}
        presence_penalty: {type: number, minimum: -2, maximum: 2}
        frequency_penalty: {type: number, minimum: -2, maximum: 2}
        add_special_tokens: {type: boolean}
        cache_salt: {type: string}
        user: {type: string, description: Whose share of a busy model it uses. A named key wins.}
        priority: {type: integer, default: 0, description: Lower is sooner.}
        logit_bias: {type: object, additionalProperties: {type: number, minimum: -100, maximum: 100}}
        seed: {type: integer}
        stop: {type: [string, array], items: {type: string}, maxItems: 64}
        stop_sequences: {type: [string, array], items: {type: string}, maxItems: 64}
        stop_token_ids: {type: array, items: {type: integer}, maxItems: 64}
        include_stop_str_in_output: {type: boolean}
        min_tokens: {type: integer, minimum: 0}
        bad_sequences: {type: array, maxItems: 64, items: {type: string, maxLength: 128}}
        ignore_eos: {type: boolean}
        skip_special_tokens: {type: boolean, default: true}
        truncate: {type: integer, minimum: 1}
        response_format: {$ref: "#/components/schemas/Format"}
        grammar: {$ref: "#/components/schemas/Format"}
        guided_json: &schema {type: [object, string], description: A JSON schema}
        guided_regex: {type: string}
        guided_choice: &choices {type: array, items: {type: string, minLength: 1}, minItems: 1}
        structured_outputs:
          type: object
          properties: {json: *schema, regex: {type: string}, choice: *choices, json_object: {type: boolean}}
    Format:
      type: object
      required: [type]
      properties:
        type: {enum: [text, json_object, json_schema, json, regex]}
        json_schema: {type: object, required: [schema], properties: {name: {type: string}, schema: *schema}}
        value: {type: [object, string], description: "TGI's place for the schema or the regex"}
    Tool:
      type: object
      required: [function]
      properties:
        type: {const: function}
        function:
          type: object
          required: [name]
          properties:
            name: {type: string, maxLength: 128}
            description: {type: string}
            parameters: {type: object, description: The JSON schema of its arguments}
            strict: {type: boolean, description: Enforce that schema under `auto` too}
    Request:
      type: object
      required: [inputs]
      properties:
        inputs: {type: [string, array], items: {type: string}, maxItems: 256}
        adapters: {type: [string, array], items: {type: [string, "null"]}, description: "A LoRA adapter, or one for each input"}
        stream: {type: boolean}
        parameters:
          $ref: "#/components/schemas/Sampling"
          properties:
            max_new_tokens: {type: integer, minimum: 1}
            adapter_id: {type: string}
            do_sample: {type: boolean}
            details: {type: boolean}
            return_full_text: {type: boolean}
            decoder_input_details: {type: boolean}
            top_n_tokens: {type: integer, minimum: 0, maximum: 20}
            logprobs: {type: integer, minimum: 0, maximum: 20, description: On DJL's routes only.}
            prompt_logprobs: {type: integer, minimum: 0, maximum: 20, description: On DJL's routes only.}
            "n": {type: integer, minimum: 1, maximum: 256, description: "On DJL's routes only, and not in a stream."}
            best_of: {type: integer, minimum: 1, maximum: 256, description: "On DJL's routes only, and not in a stream."}
            output_formatter: {enum: [json, jsonlines, sse, none]}
      examples: [{inputs: Hello, parameters: {max_new_tokens: 8}}]
    OpenAiRequest:
      $ref: "#/components/schemas/Sampling"
      properties:
        model: {type: string}
        max_tokens: {type: integer, minimum: 0, description: A chat needs at least 1.}
        n: {type: integer, minimum: 1, maximum: 256}
        stream: {type: boolean}
        stream_options: {type: object, properties: {include_usage: {type: boolean}}}
    ChatRequest:
      $ref: "#/components/schemas/OpenAiRequest"
      required: [messages]
      properties:
        messages:
          type: array
          minItems: 1
          items:
            type: object
            required: [role]
            properties:
              role: {enum: [system, developer, user, assistant, tool, function]}
              content: {type: [string, array, "null"], items: {type: object}}
              tool_calls: {type: array, items: {type: object}}
              tool_call_id: {type: string}
              reasoning_content: {type: string}
        tools: {type: array, items: {$ref: "#/components/schemas/Tool"}, maxItems: 512}
        tool_choice: {anyOf: [{type: string, description: "none, auto, required or a name"}, {type: object}], default: auto}
        parallel_tool_calls: {type: boolean, default: true}
        max_completion_tokens: {type: integer, minimum: 1}
        logprobs: {type: boolean}
        top_logprobs: {type: integer, minimum: 0, maximum: 20}
        add_generation_prompt: {type: boolean, default: true}
        continue_final_message: {type: boolean}
        documents: {type: array, items: {type: object}}
        reasoning_effort: {type: string}
        include_reasoning: {type: boolean}
        chat_template_kwargs: {type: object}
      examples: [{messages: [{role: user, content: Hello}], max_completion_tokens: 8}]
    CompletionRequest:
      $ref: "#/components/schemas/OpenAiRequest"
      required: [prompt]
      properties:
        prompt: {type: [string, array], items: {}}
        echo: {type: boolean}
        logprobs: {type: integer, minimum: 0, maximum: 20}
      examples: [{prompt: Hello, max_tokens: 8}]
    ResponseRequest:
      $ref: "#/components/schemas/Sampling"
      properties:
        model: {type: string}
        input:
          type: [string, array]
          items: {type: object, properties: {type: {enum: [message, reasoning, function_call, function_call_output, item_reference]}}}
        instructions: {type: string}
        previous_response_id: {type: string}
        store: {type: boolean, default: true}
        stream: {type: boolean}
        max_output_tokens: {type: integer, minimum: 1}
        tools:
          type: array
          maxItems: 512
          items:
            type: object
            required: [type, name]
            properties: {type: {const: function}, name: {type: string}, description: {type: string}, parameters: {type: object}, strict: {type: boolean}}
        tool_choice: {anyOf: [{enum: [none, auto, required]}, {type: object}], default: auto}
        parallel_tool_calls: {type: boolean, default: true}
        text: {type: object, properties: {format: {type: object, properties: {type: {enum: [text, json_object, json_schema]}, schema: *schema}}}}
        reasoning: {type: object, properties: {effort: {type: string}}}
        include: {type: array, items: {type: string}}
        top_logprobs: {type: integer, minimum: 0, maximum: 20}
        metadata: {type: object}
      examples: [{input: Hello, max_output_tokens: 8}]
    MessageRequest:
      $ref: "#/components/schemas/Sampling"
      required: [messages]
      properties:
        model: {type: string}
        max_tokens: {type: integer, minimum: 0, description: Required but for a count}
        system: &blocks {type: [string, array], items: {type: object, required: [type]}}
        messages:
          type: array
          minItems: 1
          items: {type: object, required: [role, content], properties: {role: {enum: [system, user, assistant]}, content: *blocks}}
        stream: {type: boolean}
        tools:
          type: array
          maxItems: 512
          items:
            type: object
            required: [name]
            properties: {name: {type: string}, description: {type: string}, input_schema: {type: object}, strict: {type: boolean}}
        tool_choice: {type: object, properties: {type: {enum: [auto, any, tool, none]}, name: {type: string}, disable_parallel_tool_use: {type: boolean}}}
        thinking: {type: object, properties: {type: {enum: [enabled, adaptive, disabled]}, display: {enum: [summarized, omitted]}}}
        output_config: {type: object, properties: {effort: {type: string}, format: {type: object, properties: {type: {const: json_schema}, schema: *schema}}}}
        metadata: {type: object, properties: {user_id: {type: string}}}
      examples: [{messages: [{role: user, content: Hello}], max_tokens: 8}]
    EmbeddingRequest:
      type: object
      required: [input]
      properties:
        model: {type: string}
        input: {type: [string, array], items: {}}
        encoding_format: {enum: [float, base64]}
        dimensions: {type: integer, minimum: 1}
    Registration:
      type: object
      properties:
        url: {type: string}
        model_name: {type: string}
        model_version: {type: string}
        engine: {type: string}
        device: {type: string}
        batch_size: {type: integer}
        max_batch_delay: {type: integer}
        max_idle_time: {type: number}
        job_queue_size: {type: integer}
        min_worker: {type: integer}
        max_worker: {type: integer}
        synchronous: {type: boolean, default: true}
    Token:
      type: object
      required: [id, text]
      properties:
        id: {type: integer}
        text: {type: string}
        log_prob: {type: [number, "null"]}
        logprob: {type: [number, "null"]}
    Details:
      type: [object, "null"]
      properties:
        finish_reason: {enum: [length, eos_token, stop_sequence, error]}
        generated_tokens: {type: integer}
        inputs: {type: string}
        tokens: {type: array, items: {$ref: "#/components/schemas/Token"}}
        prefill: {type: array, items: {$ref: "#/components/schemas/Token"}}
    Result:
      type: object
      required: [generated_text]
      properties:
        generated_text: {type: string}
        details: {$ref: "#/components/schemas/Details"}
    Record:
      type: object
      description: One line or event of a stream. The last has `generated_text`, or `error`.
      properties:
        token: {$ref: "#/components/schemas/Token"}
        outputs: {type: array, items: {type: string}}
        index: {type: integer}
        generated_text: {type: [string, "null"]}
        details: {$ref: "#/components/schemas/Details"}
        error: {type: string}
        code: {type: integer}
    Error:
      type: object
      description: "The cause is in `error` (a string; an object under /v1), in `message`, or under /endpoints in `Message`."
      properties:
        code: {type: integer}
        type: {type: string}
        message: {type: string}
        Message: {type: string}
        error: {type: [string, object]}
