-- K.format has the whole store's format; see migrations/.

-- An error for the script to return, unless the store is in this release's format.
function Format.refusal()
  local current, migrating = unpack(redis.call('HMGET', K.format, 'current', 'migrating'))
  if current == Build.FORMAT and not migrating then return nil end
  return redis.error_reply('STOREFORMAT ' .. (current or '0'))
end
