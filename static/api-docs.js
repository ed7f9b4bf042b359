// A separate file, because the content security policy allows no inline script.
SwaggerUIBundle({
  dom_id: "#reference",
  url: document.getElementById("reference").dataset.schema,
  deepLinking: true,
  filter: true,
  defaultModelsExpandDepth: 0,
  // Otherwise Swagger UI sends the schema's URL to an external validator.
  validatorUrl: null,
});
